defaults:
  - _self_
  - env: dam
  - learner: iwfqi
  - q: auto
  - experiment: null

seed: 0
device: cpu # cpu, cuda or auto
threads: 1 # the last digits of a result depend on this, so it is fixed and does not follow the machine
progress: true

budget: # high-fidelity; whichever limit comes first. With none, 360 steps.
  episodes: null
  steps: null
  seconds: null # spent inside the environment

eval:
  episodes: null # null: the task's own number, which is 0 unless the task is built in
  points: null # the most times that the policy is scored; null: every round if built in, else once

method: learner # or one of its baselines

compare: # for `mftorch compare`
  seeds: 20 # from `seed` on
  baselines: [high_only, cheap_only, pooled, fine_tuned]

hydra:
  job:
    name: mftorch
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
    subdir: ${swept:}
  help:
    app_name: mftorch
    template: |
      mftorch: reinforcement learning from few expensive samples and plenty of cheap, imperfect data.

        mftorch                                        IW-FQI on the dam
        mftorch env=puddle learner=mfmc budget.episodes=5
        mftorch env=gym env.high=CartPole-v1 learner=fqi budget.steps=2000
        mftorch -m env=puddle seed=1,2,3               a sweep
        mftorch --config-dir my_conf env=my_plant      your own configs

      Commands, each with its own --help:

        compare     a learner against its baselines, over seeds
        report      one HTML page for a run, a sweep or a comparison
        resume      go on with an interrupted run, or extend one
        pilot       is this simulator worth using?
        evaluate    score a saved policy
        export      write a policy as a lookup table or an ONNX file
        reproduce   a paper's figure, beside the published values
        nas-table   build the NAS-Bench-201 table from the official download

      Choose with group=option:

      $APP_CONFIG_GROUPS
      Change any value with name=value:

      $CONFIG
      Hydra's own flags: mftorch --hydra-help
