"""The errors that Ingot raises. Each names the cause and, where there is one, the remedy."""


class IngotError(Exception):
    """The base of every error that is about the user's model, inputs, files or machine."""


class UnsupportedError(IngotError):
    """The model uses something that Ingot cannot compile."""


class InputError(IngotError):
    """A compiled model was called with inputs that it does not accept."""


class FormatError(IngotError):
    """A file is missing, damaged, or not what it was taken for."""


class ToolchainError(IngotError):
    """The C compiler is missing or failed, or its output could not be written."""
