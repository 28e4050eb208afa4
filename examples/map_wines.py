"""Map wines whose analyses have gaps, colour the map, and place new bottles on it. Writes wines.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from probgraph import GTM, GTMClassifier, GTMRegressor
from probgraph.plots import maps

wine = load_wine(as_frame=True)
analyses, alcohol = wine.data.drop(columns="alcohol"), wine.data["alcohol"]
analyses = analyses.mask(np.random.default_rng(0).random(analyses.shape) < 0.1)
known, new = train_test_split(analyses, test_size=0.25, random_state=0)

gtm = GTM(grid=(16, 16), basis=(4, 4), regularization="auto", standardize=True).fit(known)
cultivar = GTMClassifier.from_map(gtm, known, wine.target[known.index])
strength = GTMRegressor.from_map(gtm, known, alcohol[known.index])

print(f"Cultivar of new bottles: {cultivar.score(new, wine.target[new.index]):.0%} right")
print(f"Inside the applicability domain: {cultivar.in_domain(new).mean():.0%}")
mean, std = strength.predict(new[:1], return_std=True)
print(f"Alcohol of the first: {mean[0]:.1f} ± {std[0]:.1f}; measured {alcohol[new.index[0]]:.1f}")

figure, axes = plt.subplots(2, 3, figsize=(15, 8), layout="compressed")
maps.plot_modes(gtm, known, wine.target[known.index], ax=axes[0, 0])
maps.plot_landscape(cultivar, ax=axes[0, 1])
maps.plot_landscape(strength, ax=axes[0, 2])
maps.plot_posterior(gtm, new.iloc[0], ax=axes[1, 0])
maps.plot_magnification(gtm, ax=axes[1, 1])
maps.plot_features(gtm, ["proline"], axes=axes[1, 2])
figure.savefig("wines.png")
