/* Moves a paged KV cache from a prefill rank to a decode rank:  cliq run -n 2 kv_cache
 *
 * Each rank registers the pool of pages that it already has. The decoder says which of its pages are free,
 * and the prefiller puts a layer's pages there in one batch, with a signal. So the decoder can begin on one
 * layer while the next is under way. The same code serves device memory, and ranks on different hosts. */
#include <cliq.h>
#include <stdio.h>
#include <stdlib.h>

enum { PREFILLER, DECODER };
enum { LAYERS = 8, POOL_PAGES = 61, PROMPT_PAGES = 20, PAGE_VALUES = 16 * 2 * 128 };

typedef float page[PAGE_VALUES];

static void check(cliq_status status) {
    if (status != CLIQ_OK) {
        fprintf(stderr, "%s\n", cliq_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Stands for the model's keys and values. */
static float value_of(int layer, int prompt_page, int index) {
    return (float)((layer * PROMPT_PAGES + prompt_page) * PAGE_VALUES + index);
}

static size_t place_of(int layer, int pool_page) {
    return (size_t)layer * POOL_PAGES + (size_t)pool_page;
}

static void prefill(cliq_comm *world, cliq_win *win, page *pool, const int *own) {
    int theirs[PROMPT_PAGES];
    check(cliq_recv(world, theirs, sizeof theirs, DECODER, 0, NULL, CLIQ_NOW));
    cliq_request *requests[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++) {
        cliq_piece pieces[PROMPT_PAGES];
        for (int i = 0; i < PROMPT_PAGES; i++) {
            float *values = pool[place_of(layer, own[i])];
            for (int j = 0; j < PAGE_VALUES; j++)
                values[j] = value_of(layer, i, j);
            pieces[i] = (cliq_piece){values, sizeof(page), place_of(layer, theirs[i]) * sizeof(page)};
        }
        check(cliq_put_batch(win, pieces, PROMPT_PAGES, DECODER, layer, cliq_async(&requests[layer])));
    }
    check(cliq_wait_all(requests, LAYERS, CLIQ_FOREVER, NULL));
}

static int decode(cliq_comm *world, cliq_win *win, page *pool, const int *own) {
    int wrong = 0;
    check(cliq_send(world, own, PROMPT_PAGES * sizeof *own, PREFILLER, 0, CLIQ_NOW));
    for (int layer = 0; layer < LAYERS; layer++) {
        check(cliq_wait_signal(win, PREFILLER, layer, CLIQ_FOREVER, CLIQ_NOW));
        for (int i = 0; i < PROMPT_PAGES; i++) {
            for (int j = 0; j < PAGE_VALUES; j++)
                wrong += pool[place_of(layer, own[i])][j] != value_of(layer, i, j);
        }
    }
    printf("%d pages arrived, with %d wrong values\n", LAYERS * PROMPT_PAGES, wrong);
    return wrong;
}

int main(void) {
    static page pool[LAYERS * POOL_PAGES];
    cliq_comm *world;
    cliq_win *win;
    check(cliq_init(NULL, &world));
    if (cliq_size(world) != 2) {
        fprintf(stderr, "kv_cache needs two ranks: cliq run -n 2 kv_cache\n");
        return EXIT_FAILURE;
    }
    const int rank = cliq_rank(world);
    int page_table[PROMPT_PAGES]; /* scattered, and differently on each rank */
    for (int i = 0; i < PROMPT_PAGES; i++)
        page_table[i] = (i * (7 + 10 * rank) + 3) % POOL_PAGES;

    check(cliq_win_register(world, pool, sizeof pool, NULL, &win));
    int wrong = 0;
    if (rank == PREFILLER)
        prefill(world, win, pool, page_table);
    else
        wrong = decode(world, win, pool, page_table);
    check(cliq_win_free(win));
    check(cliq_comm_free(world));
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
