"""The task `transcribe`, for Whisper and the models made from it."""
