"""Rules for losses."""

from ingot.decompose.registry import Category

RULES = Category(
    "loss",
    curated="""
        binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss multi_margin_loss
        multilabel_margin_loss_forward nll_loss2d_forward nll_loss_forward smooth_l1_loss
        soft_margin_loss
    """,
)
