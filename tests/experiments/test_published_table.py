import json
from dataclasses import asdict

from benchmarks.classifier_accuracy import PAGE, RESULTS, TABLE, markdown
from probgraph.nn.recipe import resolve_recipe


def test_the_docs_table_is_that_of_the_committed_folds():
    assert TABLE.search(PAGE.read_text(encoding="utf-8"))[0] == markdown()


def test_the_committed_folds_were_run_with_todays_presets():
    plans = [json.loads(file.read_text(encoding="utf-8")) for file in RESULTS.glob("*.json")]
    assert plans
    for plan in plans:
        assert plan["settings"] == json.loads(json.dumps(asdict(resolve_recipe(plan["preset"], {}))))
