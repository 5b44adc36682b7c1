#include <cliq.h>
#include <stdio.h>

int main(void) {
    cliq_comm *world;
    float x = 1;
    if (cliq_init(NULL, &world) || cliq_allreduce(world, &x, &x, 1, CLIQ_F32, CLIQ_SUM, CLIQ_NOW)) {
        fprintf(stderr, "%s\n", cliq_last_error());
        return 1;
    }
    printf("rank %d of %d: the sum is %g\n", cliq_rank(world), cliq_size(world), x);
    cliq_comm_free(world);
    return 0;
}
