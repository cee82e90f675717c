# A tiny Llama on made-up data, for NeMo Automodel's fine-tune recipe: python examples/automodel_finetune.py
compile:
  enabled: true
  backend: thunder_amp
  dynamic: true  # batches change length
  options: {weight_cache: auto}  # any option of thunder_amp.jit

# Under the fsdp2 strategy, the recipe ignores `compile`.
distributed: {strategy: ddp}
dist_env: {backend: gloo}  # nccl for GPUs

model:
  _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_config
  config:
    _target_: transformers.LlamaConfig
    architectures: [LlamaForCausalLM]
    vocab_size: 100
    hidden_size: 32
    intermediate_size: 64
    num_hidden_layers: 1
    num_attention_heads: 4
    num_key_value_heads: 2
    use_cache: false
  attn_implementation: sdpa
  use_liger_kernel: false
  torch_dtype: float32  # the master weights

seed: 0
step_scheduler: {global_batch_size: 2, local_batch_size: 2, num_epochs: 1, max_steps: 6, ckpt_every_steps: 1000}
checkpoint: {enabled: false, checkpoint_dir: checkpoints}
optimizer: {_target_: torch.optim.AdamW, lr: 0.003}
loss_fn: {_target_: nemo_automodel.components.loss.masked_ce.MaskedCrossEntropy}
dataset:
  _target_: nemo_automodel.components.datasets.llm.mock.build_unpacked_dataset
  num_sentences: 12
  mean_len: 12
  std_len: 3
dataloader:
  _target_: torchdata.stateful_dataloader.StatefulDataLoader
  collate_fn: nemo_automodel.components.datasets.utils.default_collater
  shuffle: false
