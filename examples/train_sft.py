"""Fine-tune a model on a file from `sql-env demos`, as a warm start for GRPO.

    python examples/train_sft.py HuggingFaceTB/SmolLM2-135M-Instruct demos.jsonl --output_dir warm

It also takes the flags of TRL's SFTConfig.
"""

from datasets import Dataset
from trl import SFTConfig, SFTTrainer, TrlParser

parser = TrlParser(SFTConfig, usage=__doc__)
parser.add_argument("model", help="A Hugging Face name or folder")
parser.add_argument("demos", help="A file from `sql-env demos`")
parser.set_defaults(assistant_only_loss=True, max_length=None)
config, args = parser.parse_args_into_dataclasses()

trainer = SFTTrainer(args.model, config, train_dataset=Dataset.from_json(args.demos))
trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
trainer.save_model()
