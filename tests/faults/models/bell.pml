/* Sleeping and waking in src/base/wait.h: no waiter sleeps through its change, even without the bound on a sleep.
 * A ringer's store waits in a buffer, as on a real processor, until it drains by itself or at the fence. */
#define RINGERS 2

byte word;
bool condition[RINGERS], buffered[RINGERS], asleep[N];

active [RINGERS] proctype ringer() {
    byte seen, i;
    buffered[_pid] = true;
#ifndef BROKEN /* no fence */
    !buffered[_pid];
#endif
    seen = word;
    if
    :: atomic { seen % 2 == 1 && word == seen -> word = seen + 1 };
       d_step { for (i : 0 .. N - 1) { asleep[i] = false }; i = 0 }
    :: else
    fi
}

active [RINGERS] proctype buffer() {
    atomic { buffered[_pid - RINGERS] -> condition[_pid - RINGERS] = true; buffered[_pid - RINGERS] = false }
}

#define me (_pid - 2 * RINGERS)

active [N] proctype waiter() {
    byte armed;
    do
    :: atomic { word = word | 1; armed = word };
       if
       :: condition[me % RINGERS] -> break
       :: else
       fi;
       asleep[me] = word == armed;
       !asleep[me];
       if
       :: condition[me % RINGERS] -> break
       :: else
       fi
    od
}
