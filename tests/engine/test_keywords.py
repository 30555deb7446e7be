"""The types of the keywords name exactly the settings that there are."""

import inspect

import rpb_jax
from rpb_jax.engine import inputs
from rpb_jax.engine.config import RECIPE_SETTINGS, SETTINGS
from rpb_jax.engine.keywords import RecipeKeywords, TrainKeywords, TrainSettings


def test_the_recipe_keywords_are_its_fields():
    assert RecipeKeywords.__optional_keys__ == {"recipe", *RECIPE_SETTINGS}


def test_each_keyword_of_train_has_a_type_once():
    named = set(inspect.signature(rpb_jax.train).parameters) - {"settings"}
    accepted = {
        *SETTINGS,
        *inputs.READ_OPTIONS,
        *inputs.MODEL_OPTIONS,
        *inputs.FEATURE_OPTIONS,
        *inputs.PROCESS_OPTIONS,
        "confidence",
        "dataset",
    }
    assert TrainSettings.__optional_keys__ == accepted - named
    passed_on = (accepted | named) - {"data", "model", "workdir", "progress"}
    assert TrainKeywords.__optional_keys__ == passed_on
