from setuptools import Extension, setup

setup(ext_modules=[Extension("keepwire.net._send", ["src/keepwire/net/_send.c"], optional=True)])
