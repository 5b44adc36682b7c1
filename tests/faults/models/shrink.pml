/* One call of src/api/shrink.c, without deadlines. Any rank may list another, and up to two die at any moment.
 * Every survivor ends; those that commit agree; if one commits, so do its living members; and if nobody is listed,
 * all commit. Sets of ranks are bits. */
#define N 3
#define VIEWS 8
#define ALL (VIEWS - 1)
#define bit(rank) (1 << (rank))
#define has(set, rank) (((set) >> (rank)) & 1)
#define count(set) (has(set, 0) + has(set, 1) + has(set, 2))
#define NONE 255

byte dead, ended, stuck, begun;
byte posted[N], committed[N] = NONE;
byte entered[VIEWS], built[VIEWS]; /* by view: the ranks that have begun, and finished, its candidate */
byte gave_up[VIEWS];
bool any_is_listed;

#define me _pid
#define members (ALL & ~view)
#define is_outnumbered ((view & ~gone) && 2 * count(members) <= N)
/* A fault, or check_build, ends a step when a member has died or has given up on it. */
#define is_spoilt ((dead | gave_up[view]) & members)
#define has_moved_on(r) (has(members, r) && (has(ended, r) || posted[r] != view))

inline leave_out(ranks) {
    if
    :: (ranks) & ~view -> view = view | (ranks); accord = 0; accord_stuck = 0; is_stuck = false
    :: else
    fi
}

#define drops_me(r) (committed[r] != NONE && has(committed[r], me))
#ifdef BROKEN /* a candidate that only others have committed to is given up */
#define offers(r) false
#else
#define offers(r) (!has(view, r) && candidate != NONE && committed[r] == candidate)
#endif
#define has_failed(r) (!has(view, r) && has(ended, r) && (!has(dead, r) || committed[r] == NONE))
#define has_news(r) (!has(view, r) && has(begun, r) && ((posted[r] & ~view) || (posted[r] == view && \
                     (!has(accord, r) || has(stuck & ~accord_stuck, r)))))

#define READ(r)                                                                                              \
    :: atomic { !has(gone, r) &&                                                                    \
                (drops_me(r) || offers(r) || has_failed(r) || has(dead, r) || has_news(r)) -> \
       if                                                                                                    \
       :: drops_me(r) -> goto fail                                                                       \
       :: !drops_me(r) && offers(r) -> goto commit                                                   \
       :: !drops_me(r) && !offers(r) && has_failed(r) -> goto fail                               \
       :: else ->                                                                                            \
          if                                                                                                 \
          :: has(dead, r) -> gone = gone | bit(r); leave_out(bit(r))                                         \
          :: else -> leave_out(posted[r]);                                                               \
             if                                                                                              \
             :: posted[r] == view -> accord = accord | bit(r); accord_stuck = accord_stuck | (stuck & bit(r)) \
             :: else                                                                                         \
             fi                                                                                              \
          fi                                                                                                 \
       fi }

#define is_posted (has(begun, me) && posted[me] == view && has(stuck, me) == is_stuck)

active [N] proctype rank() provided (!has(dead, _pid)) {
    byte view, gone, accord, accord_stuck, candidate = NONE;
    bool is_stuck;
    atomic {
        if
        :: skip
        :: view = bit((me + 1) % N); any_is_listed = true
        fi
    }
    do
    READ(0)
    READ(1)
    READ(2)
    :: atomic { !is_posted -> begun = begun | bit(me); posted[me] = view; stuck = stuck & ~bit(me) | is_stuck << me }
    /* The grace lets it find those that are dead by now. */
    :: is_posted && is_outnumbered && !(view & dead & ~gone) -> goto fail
    :: is_posted && is_stuck && !has(view, me) && !(members & ~accord_stuck) -> goto fail
    :: atomic { is_posted && !is_outnumbered && !is_stuck && !has(view, me) && !(members & ~accord) ->
                entered[view] = entered[view] | bit(me) };
       if
       :: atomic { entered[view] == members -> candidate = view; built[view] = built[view] | bit(me) };
          if
          :: built[view] == members -> goto commit
          :: is_spoilt
          fi
       :: is_spoilt || has_moved_on(0) || has_moved_on(1) || has_moved_on(2)
       fi;
       atomic { is_stuck = true; gave_up[view] = gave_up[view] | bit(me) }
    od;
commit:
    atomic { committed[me] = candidate; ended = ended | bit(me); goto done }
fail:
    ended = ended | bit(me);
done:
}

active proctype fate() {
    byte a, b;
    do
    :: atomic { count(dead) < 2 && !has(dead, 0) -> dead = dead | 1 }
    :: atomic { count(dead) < 2 && !has(dead, 1) -> dead = dead | 2 }
    :: atomic { count(dead) < 2 && !has(dead, 2) -> dead = dead | 4 }
    :: break
    od;
    timeout;
    assert((dead | ended) == ALL);
    d_step {
        for (a : 0 .. N - 1) {
            assert(has(dead, a) || any_is_listed || committed[a] != NONE);
            for (b : 0 .. N - 1) {
                assert(has(dead, a) || has(dead, b) || committed[a] == NONE || committed[b] == committed[a] ||
                       (committed[b] == NONE && has(committed[a], b)))
            }
        };
        skip
    }
}
