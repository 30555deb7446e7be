"""The flags that several commands share. Each is a keyword of the function behind the command."""

import dataclasses
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.cli.flags import (
    GROWING_LIST,
    LIST,
    NUMBER,
    SWITCH,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.data.options import ReadOptions


def _make_reading_flags() -> Flags:
    """A flag for each field of `ReadOptions`, which has its help."""
    table = {}
    for field in dataclasses.fields(ReadOptions):
        adds_up = field.name in ("assume", "ignore_columns")
        names_columns = field.name.endswith(("_column", "_columns"))
        table[field.name] = Flag(
            GROWING_LIST if adds_up else TEXT,
            FlagGroup.COLUMNS if names_columns else FlagGroup.READING,
            field.metadata["help"],
        )
    return table


READING = _make_reading_flags()
WORKDIR: Flags = {
    "workdir": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the directory that holds the certificate and all that belongs to it.",
        is_required=True,
    ),
}
JSON: Flags = {
    "json": Flag(
        SWITCH,
        FlagGroup.FILES,
        "Prints the result as JSON, and nothing else, on standard output.",
        default=False,
    ),
}
OWN_MODEL: Flags = {
    "model": Flag(
        TEXT,
        FlagGroup.MODEL,
        "Names your own model as package.module:factory, if the run was made with one.",
    ),
    "backbone": Flag(TEXT, FlagGroup.MODEL, "Names the run's backbone, if its folder has moved."),
}
OVERWRITE: Flags = {
    "overwrite": Flag(
        SWITCH,
        FlagGroup.FILES,
        "Replaces --output whatever it holds. Without it, only an earlier output of this command "
        "is replaced.",
        default=False,
    ),
}
LOSS: Flags = {
    "loss": Flag(
        TEXT,
        FlagGroup.CLAIMS,
        "Replaces the 0-1 loss. absolute_error:SCALE is a regression with errors clipped at "
        "SCALE, and package.module:name names an rpb_jax.Loss of your own.",
    ),
}
CERTIFIED_LOSS: Flags = {
    "loss": Flag(
        TEXT,
        FlagGroup.CLAIMS,
        "Names the certified loss as package.module:name, if it is one of your own.",
    ),
}
STORED_COLUMNS: Flags = {
    "prediction_columns": Flag(
        LIST,
        FlagGroup.COLUMNS,
        "Names the column of stored predictions, or two to compare, the new model first. The "
        "default is prediction.",
    ),
    "score_columns": Flag(
        TEXT,
        FlagGroup.COLUMNS,
        "Names a column of scores for each class, as in yes=p_yes,no=p_no; the highest is the "
        "answer. Of two classes, one column of probabilities is enough.",
    ),
}
# What `train` and `update` share: the model, the budget and the recipe.
TRAINING: Flags = {
    "preset": Flag(
        TEXT,
        FlagGroup.METHOD,
        "Chooses the defaults of the other flags: tight gives the lowest bound, fast trains "
        "briefly, and paper and neurips follow the paper's two versions. The default is fast.",
    ),
    "classifier": Flag(
        TEXT,
        FlagGroup.METHOD,
        "Says what a PAC-Bayes method certifies: randomized (the default) draws fresh weights for "
        "every prediction, and single is one fixed network.",
    ),
    "confidence": Flag(
        NUMBER,
        FlagGroup.CLAIMS,
        "Sets the probability that the whole certificate is true. The default is 0.965.",
    ),
    "model": Flag(
        TEXT,
        FlagGroup.MODEL,
        "Chooses linear, mlp, wide_mlp, cnn, edges, wide_edges, paper_mlp or paper_cnn, or your "
        "own model as package.module:factory. By default the preset chooses.",
    ),
    "frozen": Flag(
        LIST,
        FlagGroup.MODEL,
        "Lists the parameters to keep fixed, as paths or patterns with commas.",
    ),
    "backbone": Flag(
        TEXT,
        FlagGroup.MODEL,
        "Takes the features of pictures or text from a pretrained model: its name on the Hugging "
        "Face hub, or a folder. It needs --never_saw_data.",
    ),
    "never_saw_data": Flag(
        SWITCH, FlagGroup.MODEL, "Declares that the pretrained weights never saw these examples."
    ),
    **LOSS,
    "classes": Flag(
        LIST,
        FlagGroup.CLAIMS,
        "Lists the possible labels, with commas. By default they are those that occur.",
    ),
    "scaling": Flag(
        TEXT,
        FlagGroup.MODEL,
        "Says whether inputs are scaled: auto or none. The default is auto, but none for a model "
        "of your own that brings weights or reads integers.",
    ),
    "inequality": Flag(
        TEXT,
        FlagGroup.STAGES,
        "Chooses the inequality behind each bound: split_kl, betting, or (not for a stream) "
        "bernstein, the unexpected Bernstein inequality. By default the preset chooses.",
    ),
    "delta": Flag(
        NUMBER,
        FlagGroup.STAGES,
        "Sets the probability that the sample of examples misleads, in place of --confidence. The "
        "default is 0.025.",
    ),
    "delta_mc": Flag(
        NUMBER,
        FlagGroup.STAGES,
        "Sets the probability that the draws of classifiers mislead, in place of --confidence. "
        "The default is 0.01.",
    ),
    "draws": Flag(
        WHOLE,
        FlagGroup.STAGES,
        "Sets how many classifiers are drawn for each example in measuring; more give a tighter "
        "bound. A run's default is 1, or 10 with betting, or 30 under the preset tight.",
    ),
    "seed": Flag(
        WHOLE,
        FlagGroup.SEEDS,
        "Decides the shuffle and every draw, together with the data. The default is 0.",
    ),
    # Every field of `Recipe` that can be written as text.
    "posterior": Flag(
        TEXT,
        FlagGroup.POSTERIORS,
        "Chooses the family of the posteriors: gaussian (the default) or low_rank.",
    ),
    "epochs": Flag(
        WHOLE,
        FlagGroup.TRAINING,
        "Sets the passes over each stage's training examples. Given alone, it also applies to "
        "single networks and lifts the preset's minimum of steps.",
    ),
    "min_steps": Flag(
        WHOLE,
        FlagGroup.TRAINING,
        "Gives a small chunk more passes, until it has had this many steps.",
    ),
    "batch_size": Flag(WHOLE, FlagGroup.TRAINING, "Sets the number of examples in each step."),
    "optimizer": Flag(TEXT, FlagGroup.TRAINING, "Chooses adam, or sgd with a momentum of 0.95."),
    "learning_rate": Flag(
        NUMBER,
        FlagGroup.POSTERIORS,
        "Sets the step size for posteriors, in the units of --parameterization.",
    ),
    "schedule": Flag(
        TEXT,
        FlagGroup.TRAINING,
        "Says whether steps shrink to zero over a stage (cosine) or stay constant.",
    ),
    "parameterization": Flag(
        TEXT,
        FlagGroup.POSTERIORS,
        "Says what is trained: relative takes steps in units of the prior's standard deviation, "
        "and softplus is the paper's.",
    ),
    "prior_std": Flag(
        NUMBER,
        FlagGroup.POSTERIORS,
        "Sets the standard deviation of every weight under the first prior.",
    ),
    "prior_scale": Flag(
        NUMBER,
        FlagGroup.POSTERIORS,
        "Sets the first prior's standard deviation as a multiple of the starting weights' spread, "
        "if --prior_std is not given.",
    ),
    "objective": Flag(
        TEXT,
        FlagGroup.POSTERIORS,
        "Chooses the bound that training minimises: kl, mcallester, quadratic, lambda, or bbb "
        "(Bayes by backprop).",
    ),
    "surrogate": Flag(
        TEXT,
        FlagGroup.POSTERIORS,
        "Chooses what stands in for the 0-1 loss in training: margin, or the bounded "
        "cross-entropy of paper or neurips.",
    ),
    "excess": Flag(
        TEXT,
        FlagGroup.POSTERIORS,
        "Says which stages train on the excess loss: never, later (those with a reference) or "
        "always.",
    ),
    "kl_weight": Flag(
        NUMBER,
        FlagGroup.POSTERIORS,
        "Multiplies the KL in training. The bound always pays the whole KL.",
    ),
    "kl_discount": Flag(
        NUMBER,
        FlagGroup.POSTERIORS,
        "Multiplies a stage's KL in training once more for each stage that follows it.",
    ),
    "revisit": Flag(
        SWITCH, FlagGroup.TRAINING, "Trains each stage on the earlier chunks as well as on its own."
    ),
    "sample_activations": Flag(
        SWITCH,
        FlagGroup.POSTERIORS,
        "Trains dense layers with fresh noise for each example, in place of one draw of the "
        "weights for each batch.",
    ),
    "warm_start": Flag(
        SWITCH,
        FlagGroup.NETWORKS,
        "Fits one network in a first stage that has no bound, and puts the next prior around it.",
    ),
    "output_noise": Flag(
        NUMBER,
        FlagGroup.POSTERIORS,
        "Narrows the prior around a warm start until its noise moves the outputs by at most this "
        "share of their spread. 0 is no limit.",
    ),
    "ignore_kl": Flag(
        SWITCH,
        FlagGroup.NETWORKS,
        "Fits one network in every stage. That suits a stream, whose later batches bound a stage "
        "without its KL.",
    ),
    "point_learning_rate": Flag(
        NUMBER,
        FlagGroup.NETWORKS,
        "Sets the step size for a single network, such as that of a hold-out or a warm start.",
    ),
    "point_epochs": Flag(
        WHOLE, FlagGroup.NETWORKS, "Sets the passes over the examples for a single network."
    ),
    "point_min_steps": Flag(
        WHOLE,
        FlagGroup.NETWORKS,
        "Gives a single network more passes, until it has had this many steps.",
    ),
    "weight_decay": Flag(NUMBER, FlagGroup.NETWORKS, "Sets AdamW's weight decay."),
    "sparsity": Flag(
        NUMBER,
        FlagGroup.NETWORKS,
        "Sets a penalty on the length of each input's weights (the group lasso), which switches "
        "off inputs that do not help.",
    ),
    "ridge": Flag(
        NUMBER, FlagGroup.NETWORKS, "Sets a penalty on half the sum of the squared weights."
    ),
    "dropout": Flag(
        NUMBER,
        FlagGroup.NETWORKS,
        "Sets the share of the last hidden layer that each step leaves out.",
    ),
    "label_smoothing": Flag(
        NUMBER, FlagGroup.NETWORKS, "Sets the share of each label that is spread over all classes."
    ),
    "shift": Flag(
        WHOLE,
        FlagGroup.TRAINING,
        "Moves images at random by up to this many pixels, in training only.",
    ),
    "bfloat16": Flag(
        SWITCH,
        FlagGroup.TRAINING,
        "Rounds the operands of training's matrix products to bfloat16, which is faster on "
        "accelerators. Measuring stays in float32.",
    ),
}
AIMS: Flags = {
    "answered_error": Flag(
        NUMBER,
        FlagGroup.CLAIMS,
        "Lets the model abstain where it is unsure, so that at most this share of its answers are "
        "wrong. It is for a hold-out or stored scores.",
    ),
    "coverage": Flag(
        NUMBER,
        FlagGroup.CLAIMS,
        "Gives sets of classes, or a regression's intervals, that hold the truth for at least "
        "this share of examples. It is for a hold-out or a model that was trained elsewhere.",
    ),
}
CLAIMS: Flags = {
    "metrics": Flag(
        LIST,
        FlagGroup.CLAIMS,
        "Lists what to certify beside the error: recall, precision, false_positive_rate or "
        "balanced_error. recall:yes is for one class alone.",
    ),
    "target": Flag(
        TEXT,
        FlagGroup.CLAIMS,
        "Moves the threshold of one class so as to meet a claim on its recall, precision or "
        "false_positive_rate. Put it in quotes, as in 'recall:yes>=0.8'.",
    ),
    **AIMS,
}
# What decides a run of `train` or `sweep`.
RUN: Flags = {
    **TRAINING,
    **READING,
    **CLAIMS,
    "class_weights": Flag(
        TEXT,
        FlagGroup.CLAIMS,
        "Says how much each class's mistakes count when the model decides: balanced, or as in "
        "yes=3,no=1.",
    ),
    "method": Flag(
        TEXT,
        FlagGroup.METHOD,
        "Chooses recursive (the default), holdout, uninformed, informed or informed_excess. A "
        "flag of the stages that the method would ignore is refused.",
    ),
    "sample_size": Flag(
        WHOLE,
        FlagGroup.METHOD,
        "Uses a random subset of this many examples, or groups. By default all are used.",
    ),
    "stages": Flag(
        WHOLE, FlagGroup.STAGES, "Sets the number of stages T. By default the preset chooses."
    ),
    "split": Flag(
        TEXT,
        FlagGroup.STAGES,
        "Divides the examples into chunks: geometric, uniform, or with commas either sizes that "
        "sum to n or fractions that sum to 1. By default the preset chooses.",
    ),
    "gamma": Flag(
        TEXT,
        FlagGroup.STAGES,
        "Sets the weight of the previous stage's bound, from 0 to 1; or one for each stage, with "
        "commas. By default the preset chooses.",
    ),
    "shares": Flag(
        TEXT,
        FlagGroup.STAGES,
        "Lists each stage's weight in --delta and --delta_mc, with commas. A weight of 0 skips "
        "that stage's bound.",
    ),
    "reference_share": Flag(
        NUMBER,
        FlagGroup.STAGES,
        "Spends this part of a stage's share on a test-set bound for the stage before. The "
        "default is 0.",
    ),
    "prior_grid": Flag(
        SWITCH,
        FlagGroup.STAGES,
        "Lets stage 1 choose the first prior's variance from a grid, and pays for that choice.",
    ),
    "bins": Flag(
        WHOLE,
        FlagGroup.MODEL,
        "Encodes each number piece by piece over at most this many bins; 0 only scales it. By "
        "default the preset chooses.",
    ),
    "label_statistics": Flag(
        SWITCH,
        FlagGroup.MODEL,
        "Encodes columns with many values by each value's mean label too. The preset tight does "
        "so for a built-in model.",
    ),
    "untouched_share": Flag(
        NUMBER,
        FlagGroup.STAGES,
        "Spends this part of --delta and --delta_mc on testing a pretrained model as it is given. "
        "The default is 0, except under the preset tight.",
    ),
}
# All that `train` and `sweep` share.
RUNS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the labelled data: a table, a .npz or .npy file, a folder of pictures, or a data "
        "set such as mnist or cifar10. The default is mnist_sample, which comes with the package.",
        default="mnist_sample",
    ),
    **RUN,
    "seeds": Flag(
        LIST,
        FlagGroup.SEEDS,
        "Lists several seeds, with commas, in place of --seed. Each gets a run in a folder "
        "seed_<seed>.",
    ),
}


def parse_run_setting(name: str, value: Any) -> Any:
    """Turns a flag's value into what the keyword of `train` takes. Most need no change."""
    if name == "seeds":
        # What is no number is left for `train_seeds` to refuse.
        return [int(seed) if seed.isdigit() else seed for seed in value]
    is_named_split = name == "split" and value.isalpha()
    if name not in ("split", "gamma", "shares") or is_named_split:
        return value
    try:
        numbers = [float(part) for part in value.split(",")]
    except ValueError:
        raise RpbError(f"--{name}={value} is not a list of numbers with commas") from None
    is_one_gamma_for_all = name == "gamma" and len(numbers) == 1
    return numbers[0] if is_one_gamma_for_all else numbers
