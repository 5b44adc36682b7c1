/* Two ranks that take turns at the work, as in src/coll/gpu_turns.c: each call is done once, only while both
 * streams are in it, and no stream waits for ever. Each rank chooses freely, for each call, whether to take turns.
 * A kernel is one block, and a ticket is the number of its call. Fences order what matters, so sequential
 * consistency stands for the real ordering.
 *
 * With FAULTS, a kernel may give up, and at any point there may be an abort or either rank may die. It is assumed
 * that a keeper's grace outlasts any kernel that has begun, and that a kernel ends with its process. */
#ifdef FAULTS
#define CALLS 2
#else
#define CALLS 4
#endif

#define OFFERED 2
#define DONE 4
#define FAULTED 64
#define FULL 128

byte gate[2], ticket[2]; /* a ticket is in the control memory of the rank that reads it */
bool is_done, trouble[2], stop, fault, has_left[2], has_crashed[2];

/* Only for the assertions, and for the grace. */
byte call[2] = 1, finished;
bool is_working[2];

#define me _pid
#define other (1 - _pid)

inline give_up() {
    trouble[me] = true;
    trouble[other] = true
}

inline work() {
    if
    :: atomic { trouble[me] || stop }; give_up()
    :: atomic { !trouble[me] && !stop -> is_working[me] = true };
       assert(ticket[me] == call[me]);
       if
#ifdef FAULTS
       :: atomic { stop = true; is_working[me] = false }; give_up()
#endif
       :: d_step { assert(call[other] == call[me] && finished == call[me] - 1); finished++ };
          ticket[me] = 0;
          if
          :: me == 0 ->
#if BROKEN != 1 /* an offer that was missed stays valid */
             ticket[1] = (takes_turns -> 0 : ticket[1]);
#endif
             atomic { gate[0] = 0; is_working[0] = false };
             gate[1] = 0
          :: else ->
             is_done = true;
             atomic { gate[1] = DONE; is_working[1] = false }
          fi
       fi
    fi
}

inline begin_call() {
    if
    :: takes_turns = true
    :: takes_turns = false
    fi
}

inline end_call() {
    d_step { assert(!is_working[other] && (finished >= call[me] || stop)); call[me]++; takes_turns = false }
}

active proctype stream_0() {
    bool takes_turns;
    do
    :: call[0] > CALLS -> break
    :: else ->
       begin_call();
       gate[0] = FULL | (takes_turns -> OFFERED : 0);
       ticket[1] = (takes_turns -> call[0] : ticket[1]);
       gate[1] & (FULL | DONE | FAULTED);
       if
       :: takes_turns && is_done ->
          is_done = false;
          gate[0] = 0;
          gate[1] = gate[1] & ~DONE
       :: else -> work()
       fi;
       end_call()
    od unless has_crashed[0];
    has_left[0] = true
}

active proctype stream_1() {
    bool takes_turns;
    do
    :: call[1] > CALLS -> break
    :: else ->
       begin_call();
       if
       :: takes_turns && ticket[1] -> work()
       :: else -> ticket[0] = call[1]; gate[1] = FULL
       fi;
       !(gate[1] & FULL);
       end_call()
    od unless has_crashed[1];
    has_left[1] = true
}

#define has_arrived(rank) ((gate[rank] & (FULL | DONE)) != 0)

#ifdef FAULTS
active proctype mishap() {
    if
    :: fault = true
    :: atomic { has_crashed[0] = true; is_working[0] = false; fault = true }
    :: atomic { has_crashed[1] = true; is_working[1] = false; fault = true }
    :: skip
    fi
}

#define owner (_pid - 3)

active [2] proctype keeper() {
    bool may_be_running;
end:
    atomic { fault || stop -> stop = true };
    may_be_running = has_arrived(0);
    may_be_running = may_be_running && has_arrived(1);
#if BROKEN != 2 /* an offer earns no grace */
    may_be_running = may_be_running || gate[0] & OFFERED;
#endif
    atomic { !may_be_running || !is_working[0] && !is_working[1] -> may_be_running = false };
end_opening:
    do
    :: atomic { !has_left[owner] && !has_crashed[owner] && gate[1] != FAULTED -> gate[1] = FAULTED }
    od
}
#else
/* A rank that has finished and left is never taken for a deserter. The gates are read in the watchdog's order. */
active proctype keeper() {
    byte seen; /* the call in which it marked rank 0's gate */
    atomic { seen = (gate[0] & FULL -> call[0] : 0) };
    has_left[1];
    if
    :: !has_arrived(1) -> assert(!(gate[0] & FULL && seen == call[0]))
    :: else
    fi
}
#endif
