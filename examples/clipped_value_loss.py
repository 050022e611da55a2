"""PPO with the clipped value loss of CleanRL and OpenAI Baselines.

python run_a2c.py --env-name CartPole-v1 --algo examples.clipped_value_loss:ClippedValuePPO
"""

import torch

import a2c


class ClippedValuePPO(a2c.PPO):
    def value_loss(self, steps):
        limit = self.config.clip_param
        clipped = steps.old_values + (steps.values - steps.old_values).clamp(-limit, limit)
        errors = torch.maximum((steps.values - steps.returns) ** 2, (clipped - steps.returns) ** 2)
        return errors.mean() / 2


if __name__ == "__main__":
    config = a2c.Config(env_name="CartPole-v1", algo=ClippedValuePPO, num_frames=20_480)
    print(a2c.evaluate(a2c.train(config))["mean"])
