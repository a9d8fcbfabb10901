defaults:
  - /hydra/options/built_in@_here_
  - _self_

_target_: mftorch.envs.suite_task
name: null # null is cartpole; or acrobot, mountain_car, pendulum, frozen_lake, taxi, lunar_lander
gap: null # null is mild; or large, misleading, noise, perfect
