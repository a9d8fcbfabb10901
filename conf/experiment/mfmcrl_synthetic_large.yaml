# @package _global_
defaults:
  - mfmcrl_synthetic
  - _self_

env: { states: 1000, actions: 12 }
budget: { episodes: 15000 }
