# @package _global_
defaults:
  - override /env: iwfqi_paper
  - override /learner: paper_iwfqi
  - override /q: trees
  - _self_

env: { problem: puddle }
budget: { episodes: 60 }
learner: { round_episodes: 10, iterations: 60, epsilon: 0.3 }
q: { trees: 50, min_split: 2, min_leaf: 1, min_variance: 1.0e-7 }
paper:
  kernels: fitted
  reward_noise: 0.1
  state_noise: 0.2
  ideal_reward_noise: 0.01
  ideal_state_noise: 0.04
  draws: 500
