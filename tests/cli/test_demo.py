import json


def test_the_demo_does_all_three_jobs_well(cli, tmp_path):
    assert cli("demo", "--out", tmp_path).status == 0
    results = {
        job: json.loads((tmp_path / job / "result.json").read_text())
        for job in ("map", "communities", "classify")
    }
    for job, result in results.items():
        assert any(name.endswith(".png") and (tmp_path / job / name).is_file() for name in result["files"])
    assert results["classify"]["accuracy_mean"] > 60  # chance is 10
