"""One sweep on a two-node Ray cluster, against the same sweep run serially. Needs the `ray` extra, Linux and `ip`.

python -m scripts.reliability.ray_cluster

Ray contacts cloud metadata addresses when it starts, so the cluster lives in a network namespace that has
nothing but loopback. Where no such namespace can be made, the check is skipped.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SWEEP = ["-m", "env=puddle_drift", "learner=iwfqi,mfmc", "seed=0,1", "budget.episodes=1", "learner.low_steps=5000"]
ISOLATED = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]


def results(folder: Path, *options: str) -> dict[str, float]:
    subprocess.run([sys.executable, "-m", "mftorch", *SWEEP, f"hydra.sweep.dir={folder}", *options], check=True)
    return {path.parent.name: json.loads(path.read_text())["eval_return"] for path in folder.glob("*/summary.json")}


def compare(home: Path) -> None:
    import socket

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not the isolated namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 200_000_000}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        joining = [
            f"hydra.launcher.ray.init.address={cluster.address}",
            "+hydra.launcher.ray.init.object_store_memory=null",
        ]
        on_ray = results(home / "ray", "hydra/launcher=ray", *joining)
    finally:
        cluster.shutdown()
    assert len(on_ray) == 4 and on_ray == results(home / "serial"), "Ray and the serial sweep disagree"
    print("The two-node Ray cluster gave the serial results.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        compare(Path.home())
    elif subprocess.run([*ISOLATED, "true"], check=False).returncode:
        print("Skipped: no network namespace can be made here.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
            quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            environment = os.environ | quiet | {"HOME": scratch, "RAY_TMPDIR": scratch}
            line = [*ISOLATED, sys.executable, str(Path(__file__).resolve()), "--inside"]
            sys.exit(subprocess.run(line, env=environment, cwd=scratch, check=False).returncode)
