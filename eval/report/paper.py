"""The results in Tables I and II of the AdaGeoVLN paper."""

_PANORAMA, _RGBD, _RGB = "Panorama, odometry, depth", "RGB, depth", "Single RGB"

# Each row: the method, its observations, its metrics, and its training samples beyond R2R and RxR.
TABLES = {
    "r2r": {
        "title": "Table I: R2R-CE val_unseen",
        "metrics": ["ne", "os", "sr", "spl"],
        "rows": [
            ("HPN+DN", _PANORAMA, (6.31, 40.0, 36.0, 34.0), None),
            ("Sim2Sim", _PANORAMA, (6.07, 52.0, 43.0, 36.0), None),
            ("VLN⟳BERT", _PANORAMA, (5.74, 53.0, 44.0, 39.0), None),
            ("Ego²-Map", _PANORAMA, (5.54, 56.0, 47.0, 41.0), None),
            ("DreamWalker", _PANORAMA, (5.53, 59.0, 49.0, 44.0), None),
            ("AO-Planner", "Panorama, depth", (5.55, 59.0, 47.0, 33.0), None),
            ("g3D-LF", "RGB, odometry, depth", (5.70, 59.5, 47.2, 34.6), None),
            ("Seq2Seq", _RGBD, (7.77, 37.0, 25.0, 22.0), None),
            ("NaVid-4D", _RGBD, (5.99, 55.7, 43.8, 37.1), None),
            ("NavMorph", _RGBD, (5.75, 56.9, 47.9, 33.2), None),
            ("NaVid", _RGB, (5.47, 49.1, 37.4, 35.9), "953K"),
            ("Sim2Real", _RGB, (5.95, 55.8, 44.9, 30.4), "0K"),
            ("StreamVLN*", _RGB, (5.98, 51.3, 45.6, 42.3), None),
            ("Uni-NaVid", _RGB, (5.58, 53.3, 47.0, 42.7), "3,577K"),
            ("NaVILA*", _RGB, (5.37, 57.6, 49.7, 45.5), "12,574K"),
            ("JanusVLN*", _RGB, (5.17, 58.0, 52.8, 49.2), "0K"),
            ("AdaGeoVLN", _RGB, (5.27, 60.7, 55.7, 51.4), "0K"),
        ],
        "footnote": "* StreamVLN's oracle-navigation ablation, NaVILA without human-following "
        "data, and JanusVLN without external data.",
    },
    "rxr": {
        "title": "Table II: RxR-CE val_unseen",
        "metrics": ["ne", "sr", "spl", "ndtw"],
        "rows": [
            ("VLN⟳BERT", _PANORAMA, (8.98, 27.0, 22.6, 46.7), None),
            ("AO-Planner", "Panorama, depth", (7.06, 43.3, 30.5, 50.1), None),
            ("Seq2Seq", _RGBD, (12.10, 13.9, 11.9, 30.8), None),
            ("NavMorph", _RGBD, (8.85, 30.8, 22.8, 44.2), None),
            ("Sim2Real", _RGB, (8.79, 36.7, 25.5, 18.1), "0K"),
            ("StreamVLN", _RGB, (6.72, 48.6, 42.5, 60.2), None),
            ("Uni-NaVid", _RGB, (6.24, 48.7, 40.9, None), "3,577K"),
            ("NaVILA", _RGB, (6.77, 49.3, 44.0, 58.8), "13,132K"),
            ("JanusVLN*", _RGB, (6.46, 51.4, 44.3, 59.1), "0K"),
            ("AdaGeoVLN", _RGB, (5.64, 54.1, 44.7, 61.8), "0K"),
        ],
        "footnote": "* Without external data.",
    },
}
