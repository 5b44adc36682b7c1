/* A communicator's methods. It lives until it is closed, since a callback may drop its last reference. */
#include "native.h"

METHOD(allreduce, "zzziiw",
       cliq_allreduce(it, a[0].address, a[1].address, a[2].size, a[3].type, a[4].op, call.when))
METHOD(allreduce_rmsnorm, "zzzzzzidw",
       cliq_allreduce_rmsnorm(it, a[0].address, a[1].address, a[2].address, a[3].address, a[4].size,
                              a[5].size, a[6].type, (float)a[7].real, call.when))
METHOD(reduce, "zzziiiw",
       cliq_reduce(it, a[0].address, a[1].address, a[2].size, a[3].type, a[5].op, a[4].number, call.when))
METHOD(reduce_scatter, "zzziiw",
       cliq_reduce_scatter(it, a[0].address, a[1].address, a[2].size, a[3].type, a[4].op, call.when))
METHOD(broadcast, "zziiw", cliq_broadcast(it, a[0].address, a[1].size, a[2].type, a[3].number, call.when))
METHOD(allgather, "zzziw", cliq_allgather(it, a[0].address, a[1].address, a[2].size, a[3].type, call.when))
METHOD(allgatherv, "zzbiw",
       cliq_allgatherv(it, a[0].address, a[1].address, a[2].bytes, NULL, a[3].type, call.when))
METHOD(gather, "zzziiw",
       cliq_gather(it, a[0].address, a[1].address, a[2].size, a[3].type, a[4].number, call.when))
METHOD(scatter, "zzziiw",
       cliq_scatter(it, a[0].address, a[1].address, a[2].size, a[3].type, a[4].number, call.when))
METHOD(alltoall, "zzziw", cliq_alltoall(it, a[0].address, a[1].address, a[2].size, a[3].type, call.when))
METHOD(alltoallv, "zbzbiw",
       cliq_alltoallv(it, a[0].address, a[1].bytes, NULL, a[2].address, a[3].bytes, NULL, a[4].type,
                      call.when))
METHOD(barrier, "w", cliq_barrier(it, call.when))
METHOD(send_message, "zziiw", cliq_send(it, a[0].address, a[1].size, a[2].number, a[3].number, call.when))
METHOD(receive, "zziiw",
       cliq_recv(it, a[0].address, a[1].size, a[2].number, a[3].number,
                 call.request ? &call.request->envelope : NULL, call.when))
METHOD(free_op, "i", cliq_op_free(it, a[0].op))
METHOD(check, "", cliq_comm_status(it, NULL))
METHOD(abort_comm, "b", cliq_comm_abort(it, 1, a[0].bytes, 0))

static PyObject *create_scaled_sum(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    struct call call;
    if (!call_begin(&call, self, "d", given, count))
        return NULL;
    cliq_op op;
    return call_succeeded(&call, cliq_op_create_scaled_sum(call.handle->pointer, call.argument[0].real, &op))
               ? PyLong_FromLong((int32_t)op)
               : NULL;
}

static PyObject *rank_and_size(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const cliq_comm *comm = ((struct handle *)self)->pointer;
    return Py_BuildValue("ii", cliq_rank(comm), cliq_size(comm));
}

static PyObject *has_raised(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(((struct handle *)self)->has_raised);
}

static PyMethodDef methods[] = {
    ENTRY("allreduce", allreduce),
    ENTRY("allreduce_rmsnorm", allreduce_rmsnorm),
    ENTRY("reduce", reduce),
    ENTRY("reduce_scatter", reduce_scatter),
    ENTRY("broadcast", broadcast),
    ENTRY("allgather", allgather),
    ENTRY("allgatherv", allgatherv),
    ENTRY("gather", gather),
    ENTRY("scatter", scatter),
    ENTRY("alltoall", alltoall),
    ENTRY("alltoallv", alltoallv),
    ENTRY("barrier", barrier),
    ENTRY("send", send_message),
    ENTRY("receive", receive),
    ENTRY("create_scaled_sum", create_scaled_sum),
    ENTRY("free_op", free_op),
    ENTRY("duplicate", comm_duplicate),
    ENTRY("shrink", comm_shrink),
    ENTRY("pair", comm_pair),
    ENTRY("create_window", comm_create_window),
    ENTRY("check", check),
    ENTRY("abort", abort_comm),
    {"rank_and_size", rank_and_size, METH_NOARGS, NULL},
    {"has_raised", has_raised, METH_NOARGS, NULL},
    {"close", handle_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
PyType_Spec comm_spec = {"cliq._native.Comm", sizeof(struct handle), 0, TYPE_FLAGS, slots};
