// A convolution and its two derivatives, for many tasks at once, with channels last.
//
// Each output row sums, over the kernel's taps, one input row times that tap's matrix. A table says
// which input rows, so no patches are copied, and taps that fall on padding are skipped. convolution.py
// describes the table. SCALAR and VECTOR_BYTES come from building.py.

#include "tiles.h"

namespace {

constexpr std::int32_t NO_TAP = INT32_MIN;

struct Table {
    const std::int32_t *sources, *targets, *segment_starts, *offsets, *slab_starts;
    Index slabs, taps;
};

// The same fields, in the same order, as the array that convolution.py fills.
struct Job {
    Table table;
    Operand left, right, result;
    Index tasks, depth, width, parts, threads;
};

void multiply_segment(const Job& job, Index segment, const Scalar* left, const Operand& right, Scalar* result) {
    const Table& table = job.table;
    const Index start = table.segment_starts[segment], depth = job.depth, step = job.left.column;
    const std::int32_t* offsets = table.offsets + segment * table.taps;
    cover(table.segment_starts[segment + 1] - start, job.width, [&](auto tile, Index first, Index count, Index column) LAMBDA {
        const Scalar* rows[tile.rows];
        UNROLLED(int r = 0; r < tile.rows; r++)
            rows[r] = left + table.sources[start + first + std::min<Index>(r, count - 1)] * job.left.row;
        for (Index tap = 0; tap < table.taps; tap++) {
            if (offsets[tap] == NO_TAP) continue;
            const Scalar* matrix = right.data + tap * right.tap + column;
            for (Index k = 0, at = offsets[tap] * job.left.row; k < depth; k++, at += step, matrix += right.row)
                tile.add_product([&](int r) LAMBDA { return rows[r][at]; }, matrix);
        }
        tile.store([&](int r) LAMBDA { return result + table.targets[start + first + r] * job.width + column; }, count, false);
    });
}

void correlate_tap(const Job& job, Index slab, Index tap, const Scalar* left, const Scalar* right, Scalar* result, bool accumulate) {
    const Table& table = job.table;
    cover(job.depth, job.width, [&](auto tile, Index first, Index count, Index column) LAMBDA {
        Index places[tile.rows];
        UNROLLED(int r = 0; r < tile.rows; r++) places[r] = (first + std::min<Index>(r, count - 1)) * job.left.column;
        for (Index segment = table.slab_starts[slab]; segment < table.slab_starts[slab + 1]; segment++) {
            const Index offset = table.offsets[segment * table.taps + tap];
            if (offset == NO_TAP) continue;
            for (Index i = table.segment_starts[segment], end = table.segment_starts[segment + 1]; i < end; i++) {
                const Scalar* row = left + (table.sources[i] + offset) * job.left.row;
                tile.add_product([&](int r) LAMBDA { return row[places[r]]; }, right + table.targets[i] * job.right.row + column);
            }
        }
        tile.store([&](int r) LAMBDA { return result + (first + r) * job.width + column; }, count, accumulate);
    });
}

// The slabs of all tasks, in order, are divided into `parts` equal runs.
Index part_start(const Job& job, Index part) { return job.tasks * job.table.slabs * part / job.parts; }

}  // namespace

// result[task, target] = the sum over taps of left[task, source + offset] @ right[task, tap]
extern "C" void multiply(const Job* given) {
    const Job& job = *given;
#pragma omp parallel for num_threads(job.threads)
    for (Index part = 0; part < job.parts; part++) {
        const Index size = job.depth * job.width;
        const bool is_packed = job.right.column != 1;
        thread_local std::vector<Scalar> storage;
        Scalar* packed = aligned(storage, is_packed ? job.table.taps * size : 0);
        const Scalar* in_storage = nullptr;
        for (Index item = part_start(job, part), end = part_start(job, part + 1); item < end; item++) {
            const Index task = item / job.table.slabs, slab = item % job.table.slabs;
            Operand right = job.right;
            right.data += task * right.task;
            if (is_packed) {
                for (Index tap = 0; in_storage != right.data && tap < job.table.taps; tap++)
                    pack(right.data + tap * right.tap, right, job.depth, job.width, packed + tap * size, job.width);
                in_storage = right.data;
                right = {packed, 0, size, job.width, 1};
            }
            for (Index segment = job.table.slab_starts[slab]; segment < job.table.slab_starts[slab + 1]; segment++)
                multiply_segment(job, segment, job.left.data + task * job.left.task, right, job.result.data + task * job.result.task);
        }
    }
}

// result[part, tap] = the sum over the part's rows of outer(left[source + offset], right[target])
extern "C" void correlate(const Job* given) {
    const Job& job = *given;
#pragma omp parallel for num_threads(job.threads)
    for (Index part = 0; part < job.parts; part++) {
        for (Index first = part_start(job, part), end = part_start(job, part + 1), item = first; item < end; item++) {
            const Index task = item / job.table.slabs;
            for (Index tap = 0; tap < job.table.taps; tap++)
                correlate_tap(job, item % job.table.slabs, tap, job.left.data + task * job.left.task, job.right.data + task * job.right.task,
                              job.result.data + part * job.result.task + tap * job.depth * job.width, item > first);
        }
    }
}
