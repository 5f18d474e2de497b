"""`mnistlm hessian`."""

from PIL import Image


def test_output_says_whether_samples_were_augmented(run_cli, trained_run_directory):
    arguments = "hessian", trained_run_directory, "--patterns", 32
    stdout = run_cli(*arguments, "--eigenvalues", 1).stdout
    assert "32 samples with augmentation" in stdout
    assert "Full-batch" in stdout
    assert "32 samples without augmentation" in run_cli(*arguments, "--no-distort").stdout


def test_true_hessian_plots_its_spectral_density(run_cli, trained_run_directory):
    arguments = "hessian", trained_run_directory, "--method", "hessian", "--patterns", 32
    stdout = run_cli(*arguments, "--plot", "density.png").stdout
    assert "Lowest Hessian eigenvalues" in stdout
    assert "Density of the Hessian" in stdout
    assert Image.open("density.png").width > 500
    values = run_cli.json(*arguments, "--no-density")
    assert values["smallest_eigenvalues"][0] < 0
    assert values["density"] is None
