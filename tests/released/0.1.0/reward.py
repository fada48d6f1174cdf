def even(completion, completion_ids):
    return sum(token % 2 == 0 for token in completion_ids) / len(completion_ids)
