# @package _global_
defaults:
  - override /env: nas
  - override /learner: mfmcrl
  - override /q: table
  - _self_

budget: { episodes: 10000 }
paper: { low_returns: 5, rollout_policy: current }
