// The pieces of a matrix product. SCALAR and VECTOR_BYTES must be defined first.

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

// Strides, in elements. Tasks share an operand whose task stride is 0.
struct Operand {
    Scalar* data;
    Index task, tap, row, column;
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
    if constexpr (MOST_VECTORS > 3) column = cover_columns<3>(column, width, rows, body);
    if constexpr (MOST_VECTORS > 2) column = cover_columns<2>(column, width, rows, body);
    cover_columns<1>(column, width, rows, body);
}

// Copies a matrix so that its rows are contiguous, and `stride` apart.
void pack(const Scalar* in, const Operand& from, Index depth, Index width, Scalar* out, Index stride) {
    const Index quick = from.row == 1 && width % 4 == 0 ? depth / 4 * 4 : 0;
    for (Index n = 0; quick && n < width; n += 4) {
        for (Index k = 0; k < quick; k += 4) {
            Four block[4];
            UNROLLED(int i = 0; i < 4; i++) block[i] = *reinterpret_cast<const Four*>(in + (n + i) * from.column + k);
            UNROLLED(int i = 0; i < 4; i++)
                *reinterpret_cast<Four*>(out + (k + i) * stride + n) = Four{block[0][i], block[1][i], block[2][i], block[3][i]};
        }
    }
    for (Index k = quick; k < depth; k++) {
        if (from.column == 1) std::copy_n(in + k * from.row, width, out + k * stride);
        else for (Index n = 0; n < width; n++) out[k * stride + n] = in[k * from.row + n * from.column];
    }
}

// Memory for `size` values that begins at a whole vector.
Scalar* aligned(std::vector<Scalar>& storage, Index size) {
    storage.resize(std::max<std::size_t>(storage.size(), size + LANES));
    return storage.data() + -reinterpret_cast<std::uintptr_t>(storage.data()) % VECTOR_BYTES / sizeof(Scalar);
}

}  // namespace
