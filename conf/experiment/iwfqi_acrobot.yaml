# @package _global_
defaults:
  - override /env: iwfqi_paper
  - override /learner: paper_iwfqi
  - override /q: trees
  - _self_

env: { problem: acrobot }
budget: { episodes: 200 }
learner: { round_episodes: 10, iterations: 50, epsilon: 0.1 }
q: { trees: 50, min_split: 5, min_leaf: 2, min_variance: 1.0e-7 }
paper:
  kernels: acrobot
  gp_rows: 10000
  reward_noise: 0.01
  state_noise: 1.0
  ideal_reward_noise: 0.0001
  ideal_state_noise: 1.0
  draws: 8000
