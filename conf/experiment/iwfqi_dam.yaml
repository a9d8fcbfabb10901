# @package _global_
defaults:
  - override /env: iwfqi_paper
  - override /learner: paper_iwfqi
  - override /q: trees
  - _self_

env: { problem: dam }
budget: { episodes: 10 }
learner: { round_episodes: 1, iterations: 60, epsilon: 0.3 }
q: { trees: 100, min_split: 10, min_leaf: 1, min_variance: 1.0e-7, action_inputs: [0, 3, 5, 7, 10, 15, 20, 30] }
paper:
  kernels: dam
  reward_noise: 0.25
  state_noise: 4.0
  ideal_reward_noise: 0.25
  ideal_state_noise: 4.0
  draws: 60000
