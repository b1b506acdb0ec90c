"""What Ingot writes for users to keep: .ingot files, build folders and operator lists."""
