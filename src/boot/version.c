/* Alone in its file, so that a test can link another in its place. */
#include "boot/id.h"

/* After a release, raise it with any change to the layout or meaning of what ranks share. */
uint32_t cq_protocol_version(void) {
    return 1;
}
