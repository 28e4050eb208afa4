import json

from benchmarks.classifier_accuracy import PAGE, RESULTS, TABLE, markdown
from probgraph.nn.recipe import Recipe, resolve_recipe


def test_the_docs_tables_are_those_of_the_committed_folds():
    assert TABLE.search(PAGE.read_text(encoding="utf-8"))[0] == markdown()


def test_the_committed_folds_were_run_with_todays_presets():
    plans = [json.loads(file.read_text(encoding="utf-8")) for file in RESULTS.glob("*/*.json")]
    assert {plan["preset"] for plan in plans} >= {"tuned", "paper:DD"}
    for plan in plans:
        assert Recipe(**plan["settings"]) == resolve_recipe(plan["preset"], {})
