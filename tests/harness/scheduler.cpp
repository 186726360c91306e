// Runs a grid on one OS thread: groups one after another, and a group's threads as fibers.
//
// Each subgroup runs as far ahead as it can, and every other group is run backwards, so that a missing
// barrier shows. A fiber is made with ucontext but switched with _longjmp, which needs no system call.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "include/host.h"

using namespace ff_host;

namespace {
constexpr unsigned MAX_THREADS = 1024, MAX_SHOWN = 64;
constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16;
// As a float, this is NaN; as an integer it is far from zero.
constexpr unsigned GARBAGE = 0x7FF5A5A5;

struct Fiber {
    jmp_buf start, resume;
};

enum State { READY, AT_BARRIER, AT_MEETING, DONE };

struct Thread {
    State state;
    Fiber* fiber;
    int site;
    Lanes required, active;
    // A lane may run on to its next meeting before the others have read what it showed at the last.
    alignas(32) char offered[MAX_SHOWN], shown[MAX_SHOWN];
};

Thread threads[MAX_THREADS];
Fiber fibers[MAX_THREADS], *idle[MAX_THREADS];
unsigned fibers_made, idle_count, queries[subgroup_width + 1], weak_attempts;
unsigned &current = queries[thread_index], &size = queries[group_size], &lanes = queries[subgroup_width];
void (*entry)(void* const*);
void* const* arguments;
jmp_buf scheduler, abandon;
char fault[400];

[[noreturn]] void fail(int line, const char* format, ...) {
    const int used = snprintf(fault, sizeof fault, "line %d, group (%u, %u), thread %u: ", line,
                              queries[group_x], queries[group_y], current);
    va_list values;
    va_start(values, format);
    vsnprintf(fault + used, sizeof fault - used, format, values);
    va_end(values);
    _longjmp(abandon, 1);
}

// It never returns, so `start` stays good for one thread after another.
void fiber_main() {
    if (_setjmp(fibers[fibers_made].start)) {
        entry(arguments);
        threads[current].state = DONE;
        idle[idle_count++] = threads[current].fiber;
    }
    _longjmp(scheduler, 1);
}

Fiber* take_fiber() {
    if (idle_count) return idle[--idle_count];
    char* stack = (char*)mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) fail(0, "no memory for a stack");
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    // Stacks that all ended on the same page offset would fight over a few cache sets.
    context.uc_stack.ss_size = STACK_BYTES - fibers_made % 64 * 320;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
    return &fibers[fibers_made++];
}

void run_thread(unsigned index) {
    Thread& thread = threads[current = index];
    const bool started = thread.fiber;
    if (!started) thread.fiber = take_fiber();
    if (!_setjmp(scheduler)) _longjmp(started ? thread.fiber->resume : thread.fiber->start, 1);
}

void suspend(State state, int site) {
    Thread& thread = threads[current];
    thread.state = state, thread.site = site;
    if (!_setjmp(thread.fiber->resume)) _longjmp(scheduler, 1);
}

// The lanes that wait at the same meeting as `host`.
Lanes gathered(const Thread* subgroup, unsigned count, const Thread& host) {
    Lanes found = 0;
    for (unsigned k = 0; k < count; k++) {
        const Thread& other = subgroup[k];
        if (other.state == AT_MEETING && other.site == host.site && other.required == host.required) {
            found |= Lanes(1) << k;
        }
    }
    return found;
}

// Holds the earliest meeting that is complete. Returns false if no lane is waiting for one.
bool hold_meeting(unsigned first, unsigned count) {
    Thread *subgroup = threads + first, *chosen = nullptr, *stuck = nullptr;
    Lanes active = 0, seen = 0;
    for (unsigned k = 0; k < count; k++) {
        Thread& thread = subgroup[k];
        if (thread.state != AT_MEETING || (seen >> k & 1)) continue;
        const Lanes present = gathered(subgroup, count, thread);
        seen |= present;
        if (thread.required && thread.required != present) {
            stuck = &thread;
        } else if (!chosen || thread.site < chosen->site) {
            chosen = &thread, active = present;
        }
    }
    if (!chosen && stuck) {
        current = stuck - threads;
        fail(stuck->site, "a subgroup operation needs lanes %#lx, but lanes %#lx reached it", stuck->required,
             gathered(subgroup, count, *stuck));
    }
    for (unsigned k = 0; k < count; k++) {
        if (!(active >> k & 1)) continue;
        memcpy(subgroup[k].shown, subgroup[k].offered, MAX_SHOWN);
        subgroup[k].active = active, subgroup[k].state = READY;
    }
    return chosen;
}

void run_subgroup(unsigned first, bool backwards) {
    const unsigned count = size - first < lanes ? size - first : lanes;
    for (bool busy = true; busy;) {
        busy = false;
        for (unsigned k = 0; k < count; k++) {
            const unsigned index = first + (backwards ? count - 1 - k : k);
            if (threads[index].state == READY) run_thread(index);
            busy |= threads[index].state == READY;
        }
        busy = busy || hold_meeting(first, count);
    }
}

// Every thread has now finished or reached a barrier. Returns false if all have finished.
bool pass_barrier() {
    const Thread* waiting = threads;
    while (waiting < threads + size && waiting->state == DONE) waiting++;
    if (waiting == threads + size) return false;
    for (current = 0; current < size; current++) {
        Thread& thread = threads[current];
        if (thread.state == DONE) fail(waiting->site, "divergent barrier: this thread ended without it");
        if (thread.site != waiting->site) {
            fail(waiting->site, "divergent barrier: this thread waits on line %d instead", thread.site);
        }
        thread.state = READY;
    }
    return true;
}

void run_group(bool backwards) {
    for (unsigned k = 0; k < size; k++) threads[k].state = READY, threads[k].fiber = nullptr;
    const unsigned subgroups = (size + lanes - 1) / lanes;
    do {
        for (unsigned k = 0; k < subgroups; k++) {
            run_subgroup((backwards ? subgroups - 1 - k : k) * lanes, backwards);
        }
    } while (pass_barrier());
}

// Every record that clang hands to a sanitizer's handler starts with this.
struct Location {
    const char* file;
    unsigned line;
};
}  // namespace

extern "C" {
unsigned ff_host_query(Query what) { return queries[what]; }

void ff_host_barrier(Site site) { suspend(AT_BARRIER, int(site)); }

Lanes ff_host_meet(Site site, Lanes required, const void* value, int bytes) {
    Thread& thread = threads[current];
    memcpy(thread.offered, value, bytes);
    thread.required = required;
    suspend(AT_MEETING, int(site));
    return thread.active;
}

const void* ff_host_shown(unsigned lane) {
    const Thread& thread = threads[current];
    if (lane >= lanes || !(thread.active >> lane & 1)) {
        fail(thread.site, "a subgroup operation reads lane %u, which takes no part in it", lane);
    }
    return threads[current - current % lanes + lane].shown;
}

void ff_host_require_uniform(int bytes) {
    const Thread& thread = threads[current];
    if (memcmp(thread.shown, ff_host_shown(__builtin_ctzl(thread.active)), bytes)) {
        fail(thread.site, "an argument that must be uniform differs between lanes");
    }
}

bool ff_host_yield() {
    suspend(READY, 0);
    return weak_attempts++ % 5 == 0;
}

#define FAULT(handler, message) \
    void __ubsan_handle_##handler##_abort(const Location* at) { fail(at->line, message); }
FAULT(type_mismatch_v1, "misaligned access")
FAULT(out_of_bounds, "index out of bounds of a shared or local array")
FAULT(add_overflow, "signed overflow")
FAULT(sub_overflow, "signed overflow")
FAULT(mul_overflow, "signed overflow")
FAULT(negate_overflow, "signed overflow")
FAULT(divrem_overflow, "integer division by zero, or of the least integer by -1")
FAULT(shift_out_of_bounds, "shift by a negative count, or by the width or more")
FAULT(float_cast_overflow, "a float does not fit the integer that it is cast to")

// Returns what went wrong, or null. `shared` is where the shader's static variables lie.
const char* ff_host_launch(void (*function)(void* const*), void* const* bindings, unsigned columns,
                           unsigned rows, unsigned group_threads, unsigned width, char* shared, char* shared_end) {
    entry = function, arguments = bindings, size = group_threads, lanes = width, weak_attempts = 0;
    queries[groups_x] = columns, queries[groups_y] = rows;
    for (idle_count = 0; idle_count < fibers_made; idle_count++) idle[idle_count] = &fibers[idle_count];
    if (_setjmp(abandon)) return fault;
    for (queries[group_y] = 0; queries[group_y] < rows; queries[group_y]++) {
        for (queries[group_x] = 0; queries[group_x] < columns; queries[group_x]++) {
            for (char* at = shared; at < shared_end; at++) *at = char(GARBAGE >> size_t(at) % 4 * 8);
            run_group(queries[group_x] % 2);
        }
    }
    return nullptr;
}
}
