"""What stands for a built-in method's code in a deployment, whose stored requests are tied to it.

These are the hashes that the methods' files had in version 0.1.0. They stay as they are when a file is edited, and a
new method needs none.
"""

MARKS = {
    "one-shot": "b2353c929fe6cfb71820509cac8153a7712ccb145be3eb48be7a86de19c6855e",
    "fedavg": "b5a1996916af1dfcba2ce3459772e5b2229859b86d278dbfeec6773a67a17204",
    "fedprox": "83c5f0d2627aad3b4a63bf9ef026e05d8be997895971ed2b2e5ae044a457b96f",
    "scaffold": "3bb012b7a1a7d11216a68f6b651cb1ddd5029fc528cf106b8143ae28dcbd4d45",
    "fedadam": "0a0a5e31da778079be4d91ef3f72dfab9366311df504245d34298f7d35834ddf",
    "fedyogi": "0a0a5e31da778079be4d91ef3f72dfab9366311df504245d34298f7d35834ddf",
    "fedadagrad": "0a0a5e31da778079be4d91ef3f72dfab9366311df504245d34298f7d35834ddf",
    "cyclic": "97e853528f7ee58fa0f67ec2d8a8ec0b44793c5cb5301bcdb4fd396bdf717842",
    "fedavg-finetune": "c03dee3e0dd7215d153e579e50bf9c679f781c4676fc13ea48e77d62dd95c7e7",
    "fednova": "bb13d0be68cf61c6b223baaffd415a7362629a149b39c5c43d58058187589042",
    "ditto": "397b69c01fd33b7c32ae38b6df163f3052f6b5f6f729ed4a85926917f11dbf7b",
    "fedper": "004712681d4775b2b34c5eecba2ffa0c62efe056b15b82f25ad140e5a7441363",
    "ensemble": "8318940e207fe52662597cf269c6c4fd273fdfe3bca1280fa402e82c143e1092",
    "median": "3ed933a7888896283bd498aeb393643a3f91c1fdc72b22d6fc8ac4ecd05335af",
    "glore": "0bebe2854bbe62fe747287916b5f50f204ef7735f5ebb084feca3b335bf3a641",
    "shrinkage": "6533799728ea6002c97ca4de231f69de6ec763dab98ccf3284ac203efa96eb31",
    "lf2l": "b7fd255864be41f047235b0e3a01ec0b87114185f0800a0c2a8c0a4a79314bfb",
    "lf2l-literal": "b7fd255864be41f047235b0e3a01ec0b87114185f0800a0c2a8c0a4a79314bfb",
    "lf2l-distill": "b7fd255864be41f047235b0e3a01ec0b87114185f0800a0c2a8c0a4a79314bfb",
}
