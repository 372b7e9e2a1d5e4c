apiVersion: v2
name: quarry
description: A coordinator and pools of workers that quantize language models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
