"""Train a model with GRPO: python examples/train_grpo.py MODEL [GRPOConfig flags]"""

from trl import GRPOConfig, GRPOTrainer, TrlParser

from sql_env.integrations.trl import episode_reward, make_rollout_func, task_dataset

parser = TrlParser(GRPOConfig, usage=__doc__)
parser.add_argument("model", help="A Hugging Face name or folder")
parser.add_argument("--split", default="ecommerce")
parser.add_argument("--turns", type=int, default=4, help="Steps in an episode")
config, args = parser.parse_args_into_dataclasses()

trainer = GRPOTrainer(
    model=args.model,
    args=config,
    train_dataset=task_dataset(args.split),
    rollout_func=make_rollout_func(mode="exam", max_steps=args.turns),
    reward_funcs=episode_reward,
)
trainer.train()
trainer.save_model()
