"""The plain forms: a problem as a function of whole tensors, which the compiler schedules by itself."""
