import narrowbit


def gate_case(*pair, **options):
    """The one case of the gate's report."""
    (case,) = narrowbit.gate(*pair, **options).cases
    return case


def figures_of(case):
    return {metric.key: metric.value for metric in case.metrics}
