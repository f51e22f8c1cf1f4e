from jupyter_gpumem.advisor.replay.history import NotebookHistory
from jupyter_gpumem.advisor.replay.restart import Restart
from jupyter_gpumem.advisor.replay.work import Work


def test_generators_are_set_back_in_an_order_that_does_not_depend_on_the_hash_seed(session):
    names = list("abcdefgh")
    makers = "\n".join(f"{name} = torch.Generator().manual_seed(1)" for name in names)
    draws = " + ".join(f"torch.rand(16, generator={name})" for name in names)
    session.run_out(makers, f"out = fit_in({draws})")
    trial = session.trial("16", "8")
    notebook = NotebookHistory(session.evidence, trial.sources, from_top=False)
    restart = Restart(notebook, Work(session.evidence, notebook), trial, imports={}, by_hand=False)
    assert [maker.names[0] for maker in restart.emptied] == names
