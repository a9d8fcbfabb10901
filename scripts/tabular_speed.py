"""CPU time and memory of MFMCRL on the 200x8 synthetic MDP at -3 dB, m = 10, with all 200 test points."""

import resource
import statistics
import time

import mftorch

AUTHORS_SECONDS = 690  # a seed, extrapolated from their first 1,000 episodes


def run(seed: int, episodes: int = 10_000) -> tuple[float, mftorch.Learner]:
    started = time.process_time()
    learner = mftorch.MFMCRL(mftorch.envs.synthetic_task(seed=seed), seed=seed, rollout_policy="fixed")
    learner.learn(episodes, callback=lambda trained: trained.evaluate(200))
    return time.process_time() - started, learner


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    print(f"Imports, and compiling or loading the loop: {run(0, 50)[0]:.1f} s, once a process")
    seconds, learners = zip(*map(run, range(10)), strict=True)
    rate = sum(learner.ledger.low_steps for learner in learners) / sum(seconds)
    median = statistics.median(seconds)
    print(f"A seed: median {median:.2f} CPU s, slowest {max(seconds):.2f} (target 0.7)")
    print(f"{rate:,.0f} low-fidelity steps a CPU second; {AUTHORS_SECONDS / median:,.0f} times the authors' code")
    before = peak_megabytes()
    run(0, 200_000)
    print(f"Peak memory: {before:.0f} MB after 10,000 episodes, {peak_megabytes():.0f} MB after 200,000")
    for name, reached in (
        ("Optimal policy", [mftorch.optimum(learner.task) for learner in learners]),
        ("The simulator's optimal policy", [mftorch.optimum(learner.task, of_simulator=True) for learner in learners]),
    ):
        print(f"{name}: score {statistics.mean(exact.score for exact in reached):.3f}")
    print(f"Regret of MFMCRL: {statistics.mean(map(mftorch.regret, learners)):.2f}")


if __name__ == "__main__":
    main()
