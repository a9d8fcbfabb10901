# @package _global_
defaults:
  - override /env: synthetic
  - override /learner: mfmcrl
  - override /q: table
  - _self_

budget: { episodes: 10000 }
paper: { low_returns: 10, rollout_policy: fixed }
