// What a compiled shader may ask of scheduler.cpp. Every name starts with `ff_`, which no user's name does.
#pragma once

namespace ff_host {
typedef unsigned long Lanes;
// A line of the shader. As a default argument it tells one barrier or subgroup operation from another.
enum class Site : int {};
#define FF_SITE ::ff_host::Site site = ::ff_host::Site(__builtin_LINE())

enum Query { thread_index, group_x, group_y, groups_x, groups_y, group_size, subgroup_width };

extern "C" {
unsigned ff_host_query(Query what);
void ff_host_barrier(Site site);
// Waits for `required`, or if that is 0 for the lanes that come to the same site, and shows them `value`.
Lanes ff_host_meet(Site site, Lanes required, const void* value, int size);
// What a lane showed at this thread's last meeting. It is a fault if that lane was not there.
const void* ff_host_shown(unsigned lane);
// Lets the subgroup's other lanes run. Returns whether a weak compare-exchange should now fail for no reason.
bool ff_host_yield();
// Ends the launch with an error, unless all lanes of the last meeting showed the same first bytes.
void ff_host_require_uniform(int size);
}

inline unsigned width() { return ff_host_query(subgroup_width); }
inline unsigned lane() { return ff_host_query(thread_index) % width(); }
inline Lanes all_lanes() { return ~Lanes(0) >> (64 - width()); }

template <class T> T shown(unsigned source) { return *(const T*)ff_host_shown(source); }

template <class T> T shuffle(Site site, Lanes required, T value, unsigned source) {
    ff_host_meet(site, required, &value, sizeof value);
    return shown<T>(source);
}

inline Lanes ballot(Site site, Lanes required, bool vote) {
    const Lanes active = ff_host_meet(site, required, &vote, sizeof vote);
    Lanes votes = 0;
    for (unsigned k = 0; k < 64; k++) {
        if ((active >> k & 1) && shown<bool>(k)) votes |= Lanes(1) << k;
    }
    return votes;
}

// Atomics and reductions wrap on overflow.
template <class T> __attribute__((no_sanitize("signed-integer-overflow"))) T add(T a, T b) { return a + b; }
template <class T> __attribute__((no_sanitize("signed-integer-overflow"))) T sub(T a, T b) { return a - b; }
template <class T> __attribute__((no_sanitize("signed-integer-overflow"))) T mul(T a, T b) { return a * b; }
}  // namespace ff_host
