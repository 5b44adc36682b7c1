/* A graph is a recording of what was queued, with a lane for each stream that took part. A launch queues it
 * all again: lane 0 in the launch's stream, and each other lane in a stream of its own. */
#pragma once

#include "streams.h"

enum { MOST_LANES = 32 };

enum node_kind { TASK_NODE, SIGNAL_NODE, WAIT_NODE, EXTERNAL_RECORD_NODE, EXTERNAL_WAIT_NODE };

struct node {
    enum node_kind kind;
    int lane;
    struct task task;
    size_t signal; /* the node that a wait is for */
    CUevent event;
    unsigned follows[MOST_LANES]; /* for a signal: how much of each lane's work comes before it */
};

struct CUgraph_st {
    enum tag tag;
    unsigned references; /* from its handle, its executables and their launches */
    bool is_being_captured;
    struct node *nodes;
    size_t node_count;
    int lanes;
    CUcontext context_of_lane[MOST_LANES];
    struct tie *ties;
};

CUgraph create_graph(void);
void destroy_graph(CUgraph graph);
size_t add_node(CUgraph graph, struct node node);
