// Max pooling over windows that do not overlap, with channels last. pooling.py describes the jobs.

#include <cstdint>
#include <cstring>

namespace {

using Index = std::int64_t;
using Scalar = SCALAR;
typedef Scalar Vector __attribute__((vector_size(VECTOR_BYTES)));

// The same fields, in the same order, as the array that pooling.py fills.
struct Job {
    const Scalar *values, *other;
    Scalar* result;
    Index images, height, width, tall, wide, channels, threads;
};

// Some channels of one window: a Vector of them, or a Scalar. The indices are of the first one.
template <class Channels>
struct Window {
    const Job& job;
    Index in_scales, in_image, in_pooled;

    static Channels load(const Scalar* from) {
        Channels values;
        std::memcpy(&values, from, sizeof values);
        return values;
    }

    static void store(Scalar* to, Channels values) { std::memcpy(to, &values, sizeof values); }

    // Calls body(the place's number, its index in the image).
    template <class Body>
    void for_each_place(Body body) const {
        for (Index i = 0; i < job.tall; i++)
            for (Index j = 0; j < job.wide; j++)
                body(Channels{} + Scalar(i * job.wide + j), in_image + (i * job.width + j) * job.channels);
    }
};

template <class Body>
void for_each_window(const Job& job, Body body) {
    constexpr Index LANES = VECTOR_BYTES / sizeof(Scalar);
    const Index rows = job.height / job.tall, columns = job.width / job.wide, channels = job.channels;
#pragma omp parallel for num_threads(job.threads) if (job.images * rows * columns * channels > 16384)
    for (Index line = 0; line < job.images * rows; line++) {
        const Index image = line / rows, top = image * job.height + line % rows * job.tall;
        for (Index column = 0; column < columns; column++) {
            const Index large = (top * job.width + column * job.wide) * channels;
            const Index small = (line * columns + column) * channels;
            Index c = 0;
            for (; c + LANES <= channels; c += LANES) body(Window<Vector>{job, image * channels + c, large + c, small + c});
            for (; c < channels; c++) body(Window<Scalar>{job, image * channels + c, large + c, small + c});
        }
    }
}

}  // namespace

// As in torch, a tie goes to the first place, and a NaN wins.
extern "C" void choose(const Job* job) {
    for_each_window(*job, [job](auto window) {
        const auto scale = window.load(job->other + window.in_scales);
        auto best = scale * window.load(job->values + window.in_image), choice = decltype(best){};
        window.for_each_place([&](auto number, Index at) {
            const auto value = scale * window.load(job->values + at);
            const auto wins = (value > best) | (value != value);
            choice = wins ? number : choice;
            best = wins ? value : best;
        });
        window.store(job->result + window.in_pooled, choice);
    });
}

extern "C" void pick(const Job* job) {
    for_each_window(*job, [job](auto window) {
        auto choice = window.load(job->other + window.in_pooled), picked = choice;
        window.for_each_place([&](auto number, Index at) {
            const auto value = window.load(job->values + at);
            picked = choice == number ? value : picked;
        });
        window.store(job->result + window.in_pooled, picked);
    });
}

extern "C" void spread(const Job* job) {
    for_each_window(*job, [job](auto window) {
        auto choice = window.load(job->other + window.in_pooled), value = window.load(job->values + window.in_pooled);
        window.for_each_place([&](auto number, Index at) { window.store(job->result + at, choice == number ? value : decltype(value){}); });
    });
}
