"""How often the intervals of `mftorch evaluate` hold the truth, and how wide they are.

python -m scripts.reliability.intervals [REPEATS]
"""

import sys

import numpy as np
from gymnasium import spaces

import mftorch
from mftorch.estimators.intervals import controlled_interval, mean_interval

RELEASES = np.array([2.0, 5, 8, 14])
GAMMA, YEAR = 0.9, 52


def lake(states, actions, rng):
    """The next states and the rewards of a weekly reservoir whose state is its level and the week."""
    level, week = states.T
    inflow = (7.5 + 5 * np.cos(2 * np.pi * week / YEAR)) * rng.uniform(0.5, 1.5, len(level))
    costs = np.maximum([(8 - RELEASES[actions]) / 6, (level - 75) / 15, (20 - level) / 10], 0) ** 2
    return np.c_[np.clip(level - RELEASES[actions] + inflow, 0, 100), (week + 1) % YEAR], -costs.sum(0)


def rule(*limits):
    return lambda states: np.searchsorted(limits, states[:, 0])


def offline(policy, habit, noise, weeks, rng):
    """The estimate from logs of `habit` with random actions mixed in, and the policy's true value."""
    states, rows = np.array([[50.0, 0]]), []
    for _ in range(weeks):
        actions = rng.integers(4, size=1) if rng.random() < noise else habit(states)
        after, rewards = lake(states, actions, rng)
        rows.append((states, actions, rewards, states := after))
    logs = mftorch.Transitions(*map(np.concatenate, zip(*rows, strict=True)), np.zeros(weeks))
    box = spaces.Box(0, 100, (2,), np.float64)
    task = mftorch.Task(observation_space=box, action_space=spaces.Discrete(4), periodic={1: YEAR}, gamma=GAMMA)
    learner = mftorch.FQI(task)
    learner.values = lambda states: np.eye(4)[policy(states)]
    states, value = logs.observations.repeat(3, 0), 0.0
    for step in range(70):
        states, rewards = lake(states, policy(states), rng)
        value += GAMMA**step * rewards.mean()
    return mftorch.evaluate_offline(learner, logs), value


def summary(intervals, truths):
    estimate, low, high = np.array(intervals).T
    held = np.mean((low <= truths) & (truths <= high))
    return f"{held:.1%} | {np.median(high - low):.3g} | {np.mean(np.abs(estimate - truths)):.2g}"


def offline_table(repeats):
    good, poor, habit = rule(15, 30, 65), rule(40, 70, 90), rule(25, 45, 75)
    print("| Policy | Logs | Answered | Coverage | Width | Error |\n|---|---|---|---|---|---|")
    for name, policy in (("good", good), ("poor", poor)):
        for noise, weeks in ((1.0, 1000), (0.3, 1000), (0.3, 4000), (0.0, 1000)):
            runs = [offline(policy, habit, noise, weeks, np.random.default_rng(1000 + seed)) for seed in range(repeats)]
            kept = [(result.policy, truth) for result, truth in runs if result.refusal is None]
            found = summary(*map(np.array, zip(*kept, strict=True))) if kept else "| |"
            print(f"| {name} | {weeks:,} steps, {noise:.0%} random | {len(kept) / repeats:.0%} | {found} |", flush=True)


# The true mean, the score and the simulator's score, from a shared and a separate standard normal number
PAIRS = {
    "good": (0, lambda z, e: z, lambda z, e: z + 0.2 * e),
    "good, but far off in level and scale": (0, lambda z, e: z, lambda z, e: 50 + 3 * z + 0.6 * e),
    "unrelated": (0, lambda z, e: z, lambda z, e: 9 + e),
    "exact, but blind to a failure in 7% of episodes": (-0.2004, lambda z, e: z - 3 * (e > 1.5), lambda z, e: z),
    "success or failure, and too hopeful": (0.5, lambda z, e: 1.0 * (z > 0), lambda z, e: 1.0 * (z > -0.25)),
    "good, with skewed scores": (np.exp(0.32), lambda z, e: np.exp(0.8 * z), lambda z, e: np.exp(0.8 * z + 0.1 * e)),
}


def online_table(repeats):
    print("| Simulator | Episodes | Coverage | Width | Error | Plain coverage | Width | Error |\n" + "|---" * 8 + "|")
    for name, (truth, high, low) in PAIRS.items():
        for count in (10, 30):
            rng, found = np.random.default_rng(1000), []
            for _ in range(repeats):
                pairs, further = rng.normal(size=(2, count)), rng.normal(size=(2, 30 * count))
                scores = high(*pairs)
                found.append((controlled_interval(scores, low(*pairs), low(*further)), mean_interval(scores)))
            print(f"| {name} | {count} | {' | '.join(summary(part, truth) for part in zip(*found, strict=True))} |")


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 40
    online_table(50 * repeats)
    offline_table(repeats)
