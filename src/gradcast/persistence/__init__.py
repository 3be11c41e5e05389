"""File formats and temporary storage, independent of what is stored."""
