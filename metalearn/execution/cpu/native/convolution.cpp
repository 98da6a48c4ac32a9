// A convolution and its two derivatives, for many tasks at once, with channels last.
//
// Each output row sums, over the kernel's taps, one input row times that tap's matrix. A table says
// which input rows, so no patches are copied, and taps that fall on padding are skipped. convolution.py
// describes the table. SCALAR and VECTOR_BYTES come from building.py.

#include <algorithm>
#include <cstdint>
#include <vector>

namespace {

using Index = std::int64_t;
using Scalar = SCALAR;
typedef Scalar Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(Scalar)), may_alias));
typedef Scalar Four __attribute__((vector_size(4 * sizeof(Scalar)), aligned(sizeof(Scalar)), may_alias));

constexpr Index LANES = VECTOR_BYTES / sizeof(Scalar);
constexpr int MOST_VECTORS = VECTOR_BYTES == 64 ? 4 : 2;  // 32 registers, or 16
constexpr std::int32_t NO_TAP = INT32_MIN;

// Strides, in elements. Tasks share an operand whose task stride is 0.
struct Operand {
    Scalar* data;
    Index task, tap, row, column;
};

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

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8") for

// A block of the result that stays in registers.
template <int ROWS, int VECTORS>
struct Tile {
    static constexpr int rows = ROWS;
    Vector sums[ROWS][VECTORS] = {};

    template <class Factor>
    INLINE void add_product(Factor factor, const Scalar* right) {
        Vector values[VECTORS];
        UNROLLED(int v = 0; v < VECTORS; v++) values[v] = reinterpret_cast<const Vector*>(right)[v];
        UNROLLED(int r = 0; r < ROWS; r++) {
            const Scalar scale = factor(r);
            UNROLLED(int v = 0; v < VECTORS; v++) sums[r][v] += scale * values[v];
        }
    }

    template <class Row>
    INLINE void store(Row row, Index count, bool accumulate) const {
        UNROLLED(int r = 0; r < ROWS; r++) {
            if (r >= count) break;
            Vector* out = reinterpret_cast<Vector*>(row(r));
            UNROLLED(int v = 0; v < VECTORS; v++) out[v] = accumulate ? out[v] + sums[r][v] : sums[r][v];
        }
    }
};

template <int VECTORS, class Body>
INLINE Index cover_columns(Index column, Index width, Index rows, Body body) {
    constexpr int MOST_ROWS = VECTORS == MOST_VECTORS ? 6 : 8;
    for (; column + VECTORS * LANES <= width; column += VECTORS * LANES) {
        for (Index row = 0; row < rows;) {
            const Index left = rows - row;
            // Two half tiles waste less than a whole one and a nearly empty one.
            if (left > 4 && (left <= MOST_ROWS || left > 8)) {
                body(Tile<MOST_ROWS, VECTORS>(), row, std::min<Index>(left, MOST_ROWS), column);
                row += MOST_ROWS;
            } else if (left > 1) {
                body(Tile<4, VECTORS>(), row, std::min<Index>(left, 4), column);
                row += 4;
            } else {
                body(Tile<1, VECTORS>(), row++, 1, column);
            }
        }
    }
    return column;
}

// Calls body(tile, first row, rows, first column) until `rows` by `width` is covered. A tile with
// more rows than are left repeats the last one, and does not store the repeats.
template <class Body>
INLINE void cover(Index rows, Index width, Body body) {
    Index column = cover_columns<MOST_VECTORS>(0, width, rows, body);
    if constexpr (MOST_VECTORS > 2) column = cover_columns<2>(column, width, rows, body);
    cover_columns<1>(column, width, rows, body);
}

// Copies one tap's matrix so that its rows are contiguous.
void pack(const Scalar* in, const Operand& from, Index depth, Index width, Scalar* out) {
    const Index quick = from.row == 1 && width % 4 == 0 ? depth / 4 * 4 : 0;
    for (Index n = 0; quick && n < width; n += 4) {
        for (Index k = 0; k < quick; k += 4) {
            Four block[4];
            UNROLLED(int i = 0; i < 4; i++) block[i] = *reinterpret_cast<const Four*>(in + (n + i) * from.column + k);
            UNROLLED(int i = 0; i < 4; i++)
                *reinterpret_cast<Four*>(out + (k + i) * width + n) = Four{block[0][i], block[1][i], block[2][i], block[3][i]};
        }
    }
    for (Index k = quick; k < depth; k++)
        for (Index n = 0; n < width; n++) out[k * width + n] = in[k * from.row + n * from.column];
}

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
        if (is_packed) storage.resize(std::max<std::size_t>(storage.size(), job.table.taps * size + LANES));
        Scalar* packed = storage.data() + -reinterpret_cast<std::uintptr_t>(storage.data()) % VECTOR_BYTES / sizeof(Scalar);
        const Scalar* in_storage = nullptr;
        for (Index item = part_start(job, part), end = part_start(job, part + 1); item < end; item++) {
            const Index task = item / job.table.slabs, slab = item % job.table.slabs;
            Operand right = job.right;
            right.data += task * right.task;
            if (is_packed) {
                for (Index tap = 0; in_storage != right.data && tap < job.table.taps; tap++)
                    pack(right.data + tap * right.tap, right, job.depth, job.width, packed + tap * size);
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
