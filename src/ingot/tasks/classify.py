"""The probability of each class, for texts or for an image, as the pipelines give it."""

from typing import Any

from torch import Tensor, nn

from ingot.capture.hf import inputs
from ingot.capture.hf.loading import Loaded
from ingot.tasks import images
from ingot.tasks.program import Labels, TaskEntry, TaskProgram, require_weights, unfit
from ingot.tasks.texts import USUAL_CONTEXT, TextBatches, compiled, tokenizer_of
from ingot.tasks.tokenizer.public import Tokenizer


def _scores(logits: Tensor, config: Any) -> Tensor:
    if config.problem_type == "regression":
        return logits
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return logits.sigmoid() if is_independent else logits.softmax(-1)


class _TextClassifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.run = model, inputs.as_function(model, ("input_ids", "attention_mask"))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        logits = self.run(input_ids=input_ids, attention_mask=attention_mask).logits
        return _scores(logits, self.model.config)


class _ImageClassifier(nn.Module):
    def __init__(self, prepare: nn.Module, model: nn.Module) -> None:
        super().__init__()
        self.prepare, self.model = prepare, model

    def forward(self, image: Tensor) -> Tensor:
        return _scores(self.model(pixel_values=self.prepare(image)).logits[0], self.model.config)


def classify(loaded: Loaded) -> TaskProgram:
    model, kind = loaded.module, type(loaded.module).__name__
    if "ForSequenceClassification" not in kind and "ForImageClassification" not in kind:
        raise unfit(loaded, "has no head that classifies a text or an image")
    require_weights(loaded, model)
    labels = {"labels": TaskEntry(Labels(model.config))}
    if "ForImage" in kind:
        prepare = images.preparation_for(loaded, images.image_processor(loaded))
        example, sizes = (images.noise_image(300, 400),), (images.IMAGE_SIZES,)
        entry = TaskEntry(_ImageClassifier(prepare, model).eval(), example, sizes)
        entries = {"forward": entry} | labels
        return TaskProgram("classify_image", entries, lambda image: (images.as_image(image),))
    context = inputs.most_tokens(model) or USUAL_CONTEXT
    # The pipeline cuts no text, so one more token is kept, which shows that it is too long.
    tokenizer = compiled(loaded, tokenizer_of(loaded), context + 1)
    batches = TextBatches(tokenizer, _TextClassifier(model), context).eval()
    return TaskProgram("classify_text", {"forward": batches.entry()} | labels, Tokenizer.join)
