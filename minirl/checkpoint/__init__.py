"""The run folder and its checkpoints.

What is saved, in `checkpoints/step-N/`:

    *.distcp, .metadata      fp32 weights and Adam's moments of the models that learn     tensor_files.py
    state.pt                 every field of the loop's `State`, which is in `rl.py`       state.py
    routes-*.safetensors     with routing replay, the routes of partial rollouts          route_files.py
    manifest.json            the step's metrics, the optimizers' counters, checksums      files.py
    settings.toml            a copy of the run's `config.toml`, for a branch              origin.py
    config.json, tokenizer   as in the exported model, so that an export needs no more    model/description.py
    weight_names.json        the names of the source's weights, for an export             model/layout.py
    untrained.safetensors    a wrapper's other weights, such as a vision tower            model/layout.py
    adapter_config.json      with LoRA, whose frozen base is not saved, and minirl.json   model/adapter.py

`checkpoints.py` saves and restores all of these. No random state is saved, since sampling noise is a hash, and the
learning rate follows from the step. The settings and the inputs' fingerprints are in the run folder's `config.toml`.
`branch.py` starts a new run from another run's checkpoint.
"""
