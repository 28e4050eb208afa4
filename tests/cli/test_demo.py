import json
import shutil
import subprocess
import sysconfig


def test_the_demo_does_all_three_jobs_well(tmp_path):
    installed = shutil.which("probgraph", path=sysconfig.get_path("scripts"))
    subprocess.run([installed, "demo", "--out", "."], cwd=tmp_path, check=True)
    results = {
        job: json.loads((tmp_path / job / "result.json").read_text())
        for job in ("map", "communities", "classify")
    }
    for job, result in results.items():
        assert any(name.endswith(".png") and (tmp_path / job / name).is_file() for name in result["files"])
    assert results["classify"]["accuracy_mean"] > 60  # chance is 10
