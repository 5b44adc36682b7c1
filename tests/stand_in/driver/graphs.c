#include "graphs.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "callbacks.h"
#include "capture.h"
#include "events.h"

struct CUuserObject_st {
    enum tag tag;
    unsigned references; /* the program's */
    unsigned ties;
    struct callback destructor;
};

struct tie {
    struct tie *next;
    CUuserObject object;
};

struct CUgraphExec_st {
    enum tag tag;
    CUgraph graph;
    struct mark *latest_launch;
};

/* ---- User objects ---- */

static void destroy_if_unused(CUuserObject object) {
    if (object->references || object->ties)
        return;
    object->tag = DESTROYED;
    count(STAND_IN_USER_OBJECTS, -1);
    queue_callback(&object->destructor);
}

static void take_references(CUuserObject object, unsigned references) {
    checked(object, USER_OBJECT, "user object");
    REQUIRE(references <= object->references, "the program has only %u references", object->references);
    object->references -= references;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *argument, CUhostFn destroy, unsigned references,
                            unsigned flags) {
    ENTER(PLAIN);
    REQUIRE(references && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            "it takes a reference, and CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
    *object = undying(sizeof **object);
    **object = (struct CUuserObject_st){USER_OBJECT, references, .destructor = {destroy, argument}};
    count(STAND_IN_USER_OBJECTS, 1);
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned references) {
    ENTER(UNDOES);
    take_references(object, references);
    destroy_if_unused(object);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned references, unsigned flags) {
    ENTER(PLAIN);
    checked(graph, GRAPH, "graph");
    take_references(object, flags & CU_GRAPH_USER_OBJECT_MOVE ? references : 0);
    struct tie *tie = zeroed(sizeof *tie);
    *tie = (struct tie){graph->ties, object};
    graph->ties = tie;
    object->ties++;
    return CUDA_SUCCESS;
}

/* ---- Graphs ---- */

CUgraph create_graph(void) {
    CUgraph graph = undying(sizeof *graph);
    *graph = (struct CUgraph_st){GRAPH, .references = 1};
    count(STAND_IN_GRAPHS, 1);
    return graph;
}

size_t add_node(CUgraph graph, struct node node) {
    const size_t index = graph->node_count++;
    if ((index & (index + 1)) == 0) {
        struct node *nodes = realloc(graph->nodes, 2 * (index + 1) * sizeof node);
        MUST(nodes);
        graph->nodes = nodes;
    }
    graph->nodes[index] = node;
    return index;
}

static void drop_graph(CUgraph graph) {
    if (--graph->references > 0)
        return;
    for (size_t i = 0; i < graph->node_count; i++)
        free(graph->nodes[i].task.details);
    free(graph->nodes);
    for (struct tie *tie; (tie = graph->ties); free(tie)) {
        graph->ties = tie->next;
        tie->object->ties--;
        destroy_if_unused(tie->object);
    }
}

void destroy_graph(CUgraph graph) {
    graph->tag = DESTROYED;
    count(STAND_IN_GRAPHS, -1);
    drop_graph(graph);
}

static CUgraph finished_graph(CUgraph graph) {
    checked(graph, GRAPH, "graph");
    REQUIRE(!graph->is_being_captured, "the graph is still being captured");
    return graph;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER(UNDOES);
    destroy_graph(finished_graph(graph));
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    ENTER(IN_CONTEXT);
    REQUIRE(flags == 0, "the stand-in lacks these flags");
    finished_graph(graph)->references++;
    *executable = undying(sizeof **executable);
    **executable = (struct CUgraphExec_st){EXECUTABLE, graph};
    count(STAND_IN_GRAPHS, 1);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER(UNDOES);
    checked(executable, EXECUTABLE, "executable graph");
    executable->tag = DESTROYED;
    drop_mark(executable->latest_launch);
    drop_graph(executable->graph);
    count(STAND_IN_GRAPHS, -1);
    return CUDA_SUCCESS;
}

/* ---- Launches ---- */

static void replay_node(const struct node *node, CUstream stream, struct mark **marks, size_t index) {
    struct task task = node->task;
    switch (node->kind) {
    case TASK_NODE:
        if (task.details)
            task.details = memcpy(zeroed(task.details_bytes), task.details, task.details_bytes);
        append(stream, task);
        break;
    case SIGNAL_NODE: append_signal(stream, marks[index] = create_mark()); break;
    case WAIT_NODE: append_wait(stream, marks[node->signal]); break;
    case EXTERNAL_RECORD_NODE: record_event(find_event(node->event), stream); break;
    case EXTERNAL_WAIT_NODE: append_wait(stream, find_event(node->event)->mark); break;
    }
}

static void replay(CUgraph graph, CUstream stream) {
    CUstream lanes[MOST_LANES] = {stream};
    struct mark **marks = zeroed(graph->node_count * sizeof(struct mark *));
    for (int lane = 1; lane < graph->lanes; lane++) {
        lanes[lane] = open_stream(graph->context_of_lane[lane], false);
        lanes[lane]->is_closed = true;
    }
    for (size_t i = 0; i < graph->node_count; i++)
        replay_node(&graph->nodes[i], lanes[graph->nodes[i].lane], marks, i);
    for (size_t i = 0; i < graph->node_count; i++)
        drop_mark(marks[i]);
    free(marks);
}

static enum progress end_launch(struct task *task) {
    drop_graph(task->subject);
    return FINISHED;
}

/* Launches of one executable follow each other, whatever their streams. */
CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    ENTER(PLAIN);
    CUstream stream = find_stream(handle);
    TRY(refuse_if_capturing(stream));
    prepare_stream(stream, &(struct task){0});
    checked(executable, EXECUTABLE, "executable graph");
    CUgraph graph = executable->graph;
    REQUIRE(stream->context == graph->context_of_lane[0], "the stand-in lacks launches in another context");
    append_wait(stream, executable->latest_launch);
    replay(graph, stream);
    graph->references++;
    append(stream, (struct task){end_launch, .subject = graph, .takes_room = true});
    drop_mark(executable->latest_launch);
    append_signal(stream, executable->latest_launch = create_mark());
    return CUDA_SUCCESS;
}
