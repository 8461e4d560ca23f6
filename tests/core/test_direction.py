import pytest

from tfhooks.core.direction import direction_of


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("loss eval_loss dev/loss average_loss word_error_rate ppl RMSE cross_entropy", "min"),
        ("auc auc_precision_recall eval_accuracy top_5_acc macroF1 approx_bleu_score", "max"),
        ("ndcg@10 rouge_L_fscore exact_match examples_per_sec", "max"),
        ("miss glossary accumulated neg_log_perplexity accuracy_error label/mean", None),
    ],
)
def test_a_name_tells_its_direction_by_whole_words(names, direction):
    assert {name: direction_of(name) for name in names.split()} == dict.fromkeys(
        names.split(), direction
    )
