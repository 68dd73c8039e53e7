"""What a stream benchmark runs."""

from dataclasses import dataclass

from omegabuffer.runs.settings import define_setting, validate_choices

SCENARIOS = ("gaussians", "label-shift", "no-shift", "recorded")
METHODS = ("everything", "recent", "fine-tune", "propensity", "paper-1", "paper-2", "omega")
# These know the true class priors.
ORACLES = ("paper-oracle", "omega-oracle")


@dataclass(frozen=True)
class StreamSettings:
    """Everything that decides a stream benchmark. Each field is also an option of `omegabuffer stream`."""

    scenario: str = define_setting(
        "label-shift", "recorded follows the data's own times, in CLEAR's layout", SCENARIOS
    )
    data: str = define_setting(
        "cifar10", "cifar10, fashion-mnist, an .npz file, or a directory of .npz files or of images"
    )
    weights: str | None = define_setting(
        None, "ResNet-18's, as .safetensors or .pth (default: torchvision's)", metavar="FILE"
    )
    resolution: int = define_setting(96, "pixels a side that ResNet sees")
    steps_per_pair: int = define_setting(6, "steps for the label shift's peak to move one class on")
    steps: int | None = define_setting(None, "time steps (default: 160 for gaussians, otherwise 60)")
    rows: int | None = define_setting(None, "examples a step (default: 2000 for gaussians, otherwise 200)")
    test_times: int = define_setting(4, "times to test at, for each seed")
    methods: tuple[str, ...] = define_setting(
        METHODS,
        f"also {' and '.join(ORACLES)}, which know the true class priors",
        METHODS + ORACLES,
        metavar="METHOD",
    )
    seeds: tuple[int, ...] = define_setting((0,), "each draws its own stream and test times")
    train: str = define_setting("head", "the part of ResNet to train", ("head", "last-block"))
    epochs: int = define_setting(20, "for last-block")
    paper_input: str = define_setting("pixels", "what the paper's g sees of an image", ("pixels", "features"))
    paper_updates: int = define_setting(200, "steps that train the paper's g")

    def __post_init__(self) -> None:
        validate_choices(self)
        if not self.methods:
            raise ValueError(f"--methods takes one or more of {', '.join(METHODS + ORACLES)}")
        minimums = {
            "resolution": 32,
            "steps": 3,
            "rows": 20,
            "test_times": 1,
            "epochs": 1,
            "paper_updates": 1,
        }
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}")
        if self.steps_per_pair < 2:
            raise ValueError(f"--steps-per-pair must be at least 2, not {self.steps_per_pair}")
        if not self.seeds or min(self.seeds) < 0:
            raise ValueError("--seeds takes one or more numbers from 0 up")
        if set(self.methods) & set(ORACLES) and self.scenario not in ("label-shift", "no-shift"):
            raise ValueError(f"the oracles need known class priors, which {self.scenario} does not have")
        if self.scenario == "gaussians" and self.train != "head":
            raise ValueError("--train last-block needs images, which gaussians does not have")
