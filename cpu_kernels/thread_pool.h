// Runs the tasks of one op on several threads.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace mlxserve {

// Each thread starts on its own run of neighbouring tasks, so that it reads memory as one stream, and then
// takes what is left of the others' runs. A thread that the system has not scheduled therefore delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shared_(std::make_shared<Shared>(threads)) {
    try {
      // Detached, so that neither the end of the process nor a forked child waits for them.
      for (int thread = 1; thread < threads; thread++)
        std::thread([shared = shared_, thread] { shared->serve(thread); }).detach();
    } catch (...) {
      shared_->stop();
      throw;
    }
  }
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool() { shared_->stop(); }

  int threads() const { return int(shared_->runs.size()); }

  // Calls body(task, thread) for every task below `count`, and returns when all are done.
  template <class Body>
  void run(long count, const Body& body) {
    Job job = {&body, [](const void* erased, long task, int thread) {
                 (*static_cast<const Body*>(erased))(task, thread);
               }};
    if (count > 1 && threads() > 1) return shared_->run(count, job);
    for (long task = 0; task < count; task++) job.call(job.body, task, 0);
  }

 private:
  // Long enough to bridge the Python between two ops, short enough that an idle server uses no processor.
  static constexpr std::chrono::microseconds kSpinTime{300};
  // Yielding now and then keeps spinning cheap when there are more threads than free cores.
  static constexpr int kSpinsPerYield = 512;

  struct Job {
    const void* body;
    void (*call)(const void* body, long task, int thread);
  };

  struct alignas(64) Run {
    std::atomic<long> left{0};
    long end = 0;
  };

  struct Shared {
    explicit Shared(int threads) : runs(threads) {}

    std::vector<Run> runs;
    alignas(64) Job job = {};
    std::atomic<unsigned> generation{0};
    std::atomic<bool> stopping{false};
    alignas(64) std::atomic<long> unfinished{0};
    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable wakeup;

    void run(long count, Job next) {
      job = next;
      unfinished.store(count, std::memory_order_relaxed);
      const long threads = long(runs.size());
      for (long thread = 0; thread < threads; thread++) {
        runs[thread].end = count * (thread + 1) / threads;
        runs[thread].left.store(runs[thread].end - count * thread / threads, std::memory_order_release);
      }
      announce();
      work(0);
      while (!spin_until([&] { return unfinished == 0; })) std::this_thread::yield();
    }

    void stop() {
      stopping = true;
      announce();
    }

    void announce() {
      generation++;
      if (sleepers == 0) return;
      std::lock_guard<std::mutex> lock(mutex);
      wakeup.notify_all();
    }

    // `job` and `end` are read only after a claim: until that task is reported, no other job can start.
    void work(int thread) {
      long done = 0;
      for (size_t offset = 0; offset < runs.size(); offset++) {
        Run& from = runs[(thread + offset) % runs.size()];
        for (long left = from.left; left > 0;) {
          if (!from.left.compare_exchange_weak(left, left - 1)) continue;
          job.call(job.body, from.end - left, thread);
          done++;
          left = from.left;
        }
      }
      if (done) unfinished -= done;
    }

    void serve(int thread) {
      for (unsigned seen = generation; !stopping;) {
        work(thread);
        await([&] { return generation != seen; });
        seen = generation;
      }
    }

    template <class Ready>
    void await(const Ready& ready) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (std::chrono::steady_clock::now() < deadline) {
        if (spin_until(ready)) return;
        std::this_thread::yield();
      }
      std::unique_lock<std::mutex> lock(mutex);
      sleepers++;
      wakeup.wait(lock, ready);
      sleepers--;
    }

    template <class Ready>
    static bool spin_until(const Ready& ready) {
      for (int spin = 0; spin < kSpinsPerYield; spin++) {
        if (ready()) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
      }
      return false;
    }
  };

  std::shared_ptr<Shared> shared_;
};

}  // namespace mlxserve
