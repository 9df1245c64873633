// A Thrust sort loop that knows nothing of gpumem. preload/compare.py describes its protocol.
#include <chrono>
#include <cstdio>
#include <iostream>
#include <string>

#include <thrust/device_vector.h>
#include <thrust/inner_product.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

constexpr unsigned STEPS = 20;

struct Scramble {
    unsigned seed;

    __device__ unsigned operator()(unsigned index) const
    {
        unsigned mixed = (index + seed) * 2654435761u;
        return (mixed ^ mixed >> 15) * 2246822519u;
    }
};

// Each key is weighted by its place, so the sum shows a wrong order too.
static unsigned sort_all()
{
    unsigned sum = 0;
    for (unsigned step = 0; step < STEPS; step++) {
        thrust::device_vector<unsigned> keys((1 << 20) + 50000 * step);
        thrust::tabulate(keys.begin(), keys.end(), Scramble{step});
        thrust::sort(keys.begin(), keys.end());
        sum = thrust::inner_product(keys.begin(), keys.end(), thrust::counting_iterator<unsigned>(1),
                                    31 * sum);
    }
    return sum;
}

int main()
{
    using Clock = std::chrono::steady_clock;
    for (std::string request; std::getline(std::cin, request);) {
        unsigned sum = sort_all();
        if (request.rfind("result", 0) == 0) {
            std::cout << sum << std::endl;
            continue;
        }
        Clock::time_point start = Clock::now();
        sort_all();
        std::cout << std::chrono::duration<double>(Clock::now() - start).count() / STEPS << std::endl;
    }
}
